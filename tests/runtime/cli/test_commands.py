import json
import subprocess
import sys

import onnxruntime
import pytest

import genloop
from genloop.cli import flags
from genloop.providers import wheels
from genloop.sampling.options import OPTION_NAMES
from support import DATA, cases, check_case, fresh_model, package, shared_model

NAME = "gemma2-oga-gqa"
MODEL = "-m", package(NAME)
EXACT = "--max-new-tokens", 12, "--ignore-eos"


def test_help_imports_nothing_heavy():
    script = "import sys, genloop.cli; print({'numpy', 'onnxruntime', 'rich'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_every_option_that_can_be_spelt_is_a_flag():
    assert set(OPTION_NAMES) - set(flags.GENERATION_FLAGS) == {"logits_processors"}


def test_a_flags_help_is_its_options_docstring(cli):
    printed = " ".join(cli("generate", "--help")[1].split())
    assert "before --top-k" in printed
    assert "`" not in printed and "PIL" not in printed  # Later paragraphs are about Python.


def test_every_load_argument_is_a_flag():
    assert set(genloop.load.__kwdefaults__) == set(flags.LOAD_FLAGS)


@pytest.mark.parametrize(
    "command",
    ["chat", "serve --port 0", "convert -o out", "compile -o out", "inspect", "verify"],
)
def test_every_command_takes_its_model_the_same_way(cli, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    for model in (["absent"], ["--model", "absent"], ["-m", "absent"]):
        assert "absent does not exist" in cli(*command.split(), *model)[2]
    assert "Give one model" in cli(*command.split(), "one", "--model", "another")[2]


@pytest.mark.parametrize(
    "stdin", ["é\nb\n".encode(), "é\r\nb\r\n".encode("utf-16"), "é\r\nb".encode("utf-8-sig")]
)
def test_a_prompt_on_standard_input_is_the_same_prompt(cli, stdin):
    expected = shared_model(NAME).generate("é\nb", max_new_tokens=12, ignore_eos=True)
    status, printed, notes = cli("generate", *MODEL, *EXACT, "--json", stdin=stdin)
    assert (status, json.loads(printed)["token_ids"]) == (0, expected.token_ids)
    assert "Running on cpu" in notes


def test_only_the_answer_goes_to_standard_output_and_it_stays_text(cli):
    status, printed, notes = cli("generate", "hi", *MODEL, "--regex", r"a\x1b\[2J\x07\u009b\[b\]")
    assert (status, printed) == (0, "a␛[2J␇\ufffd[b]\n")
    assert "tokens/s" in notes


def test_flags_reach_the_options(cli, tmp_path):
    (schema := tmp_path / "schema.json").write_text('{"enum": ["yes"]}', "utf-16")
    assert cli("generate", "hi", *MODEL, "--json-schema", schema)[1] == '"yes"\n'
    printed = cli("generate", "hi", *MODEL, *EXACT, "--logit-bias", "200=99", "--logprobs", 1)[1]
    assert [entry["token_id"] for entry in json.loads(printed)["logprobs"]] == [200] * 12
    plain = cli("generate", "hi", *MODEL, *EXACT)[1]
    assert (
        cli("generate", "hi", *MODEL, *EXACT, "--speculate", package(NAME), "--no-rewrite")[1]
        == plain
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", "hi", "-m", "absent"], "absent does not exist"),
        (["generate", "hi", *MODEL, "--temperature", -1], "temperature must be"),
        (["generate", "hi", *MODEL, "--logit-bias", "x"], "ID=AMOUNT"),
        (["generate", "hi", *MODEL, "--image", "a.png"], "text-only"),
        (["generate", "hi", *MODEL, "--session-option", "x"], "takes KEY=VALUE"),
        (["generate", *MODEL], "The prompt is empty"),
        (["compile", package(NAME), "-o", "out", "--provider", "cpu"], "does not compile"),
        (["convert", package(NAME), "-o", "out"], "is no checkpoint"),
        (["bench", "-i", package(NAME), "-l", "x"], "-l takes"),
    ],
)
def test_an_error_is_one_message(cli, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    status, printed, notes = cli(*arguments)
    assert (status, printed, list(tmp_path.iterdir())) == (1, "", [])
    assert message in notes.splitlines()[-1]


def test_convert_writes_a_package(cli, tmp_path):
    source = DATA / "families" / "llama"
    assert cli("convert", source, "-o", tmp_path / "out", "-p", "fp32")[0] == 0
    check_case(fresh_model(tmp_path / "out"), next(iter(cases(source).values())))


def test_inspect_gives_the_size_that_the_cache_then_has(cli):
    facts = json.loads(cli("inspect", package(NAME), "--length", 700, "--json")[1])
    generator = shared_model(NAME).generator()
    generator.append([200] * 700)
    assert facts["cache"]["bytes"] == generator.cache.stats().nbytes
    assert "its window" in cli("inspect", package(NAME))[1]


def test_doctor_lists_providers_and_finds_clashing_wheels(cli, monkeypatch):
    status, printed, _ = cli("doctor")
    assert (status, "device 0: the CPU" in printed) == (0, True)
    monkeypatch.setattr(
        wheels, "onnxruntime_wheels", lambda: {"onnxruntime": "1", "onnxruntime-gpu": "1"}
    )
    status, printed, _ = cli("doctor")
    assert (status, "onnxruntime and onnxruntime-gpu overwrite each other" in printed) == (1, True)


def test_files_that_hold_something_else_are_not_replaced(cli, tmp_path):
    (file := tmp_path / "config.json").write_text("{}")
    status, _, notes = cli("bench", "-i", MODEL[1], "-o", tmp_path / "config")
    assert (status, "holds something else" in notes) == (1, True)
    commands = f"/save {file}\n" + f"/save {tmp_path / 'chat'}\n" * 2
    _, _, notes = cli("chat", MODEL[1], stdin=commands.encode())
    assert ("not a saved chat" in notes, notes.count("Saved to")) == (True, 2)
    assert file.read_text() == "{}"


def test_migraphx_without_its_wheel_says_what_to_install(cli):
    if "MIGraphXExecutionProvider" in onnxruntime.get_available_providers():
        pytest.skip("it is installed")
    status, _, notes = cli("generate", "hi", "-m", MODEL[1], "--provider", "migraphx")
    assert (status, "onnxruntime-migraphx" in notes) == (1, True)


def test_a_file_of_tools_that_is_not_json_is_named(cli, tmp_path):
    (path := tmp_path / "tools.json").write_text('[{"name": "find"},\n]')
    status, _, notes = cli("generate", "hi", *MODEL, "--tools", path)
    assert status == 1
    assert "tools.json is not valid JSON" in notes
