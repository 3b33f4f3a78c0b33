"""Reading `--arm` and `-epl`."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import genloop
from genloop.cli.arms import ArmOverrides, parse_arm, parse_arms


def test_every_kind_of_key():
    spec = (
        r"b:model=C:\m\x,cache-mode=swap,rewrite=false,threads=2,top_p=0.5,logit_bias=7=-1,"
        "stop_token_ids=12,"
        "provider_options.level=3,session-option.a.b=c=d,HIP_VISIBLE_DEVICES=0,1,env.lower="
    )
    assert parse_arm(spec) == ArmOverrides(
        "b",
        r"C:\m\x",
        {"cache_mode": "swap", "rewrite": False, "threads": 2}
        | {"provider_options": {"level": "3"}, "session_options": {"a.b": "c=d"}},
        {"top_p": 0.5, "logit_bias": {7: -1.0}, "stop_token_ids": [12]},
        {"HIP_VISIBLE_DEVICES": "0,1", "lower": ""},
    )
    assert parse_arm("base") == parse_arm("base:") == ArmOverrides("base")


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("threads=1", "takes NAME:KEY=VALUE"),
        ("a:threads", "is not KEY=VALUE"),
        ("a:thread=1", "Did you mean threads"),
        ("a:threads=many", "a whole number"),
        ("a:rewrite=maybe", "true or false"),
        ("a:temperature=-1", "In --arm a: temperature must be"),
        ("a:max_new_tokens=3", "the same for every arm"),
        ("a:provider_options=x", "provider_options.KEY=VALUE"),
    ],
)
def test_a_wrong_arm_is_refused(spec, message):
    with pytest.raises(genloop.ArgumentError, match=message):
        parse_arm(spec)


@given(st.dictionaries(st.text("ABC", min_size=1), st.text("a0,:/\\.-")))
def test_values_come_through_whole(variables):
    settings = ",".join(f"{name}={value}" for name, value in variables.items())
    assert parse_arm(f"a:{settings}").environment == variables


@pytest.mark.parametrize(
    ("libraries", "names"),
    [
        (["b/old/lib/x.so", "b/new/lib/x.so"], ["old", "new"]),
        (["x1.so", "x2.so"], ["x1.so", "x2.so"]),
        (["a/x.so", "a/x.so"], ["library 1", "library 2"]),
    ],
)
def test_libraries_are_named_by_what_differs(libraries, names):
    arms = parse_arms([], libraries)
    assert [(arm.name, arm.load_args["ep_library"]) for arm in arms] == [
        *zip(names, libraries, strict=True)
    ]


def test_one_library_is_for_every_arm_that_names_none():
    arms = parse_arms(["a", "b:ep_library=own.so"], ["shared.so"])
    assert [arm.load_args["ep_library"] for arm in arms] == ["shared.so", "own.so"]
    with pytest.raises(genloop.ArgumentError, match="not both"):
        parse_arms(["a"], ["one.so", "two.so"])
