"""Each key of generation_config.json that changes an answer is honoured, or warned of."""

import json
import math

import pytest

import genloop
from support import copy_package, fresh_model, shared_model

NAME = "gemma2-oga-gqa"


@pytest.fixture
def configured(tmp_path):
    def load(**config):
        folder = copy_package(NAME, tmp_path / "model")
        (folder / "generation_config.json").write_text(json.dumps(config))
        return fresh_model(folder)

    return load


def preferring(*ids):
    """Return options under which the model writes the first of these ids that is allowed."""

    def prefer(so_far, logits):
        logits[list(ids)] = [1000 - rank for rank in range(len(ids))]
        return logits

    return {"logits_processors": [prefer], "logit_bias": {ids[0]: 100}}


@pytest.mark.parametrize(
    ("config", "written"),
    [
        ({"suppress_tokens": [430, 9999]}, [431] * 4),
        ({"begin_suppress_tokens": [430]}, [431, 430, 430, 430]),
        ({"bad_words_ids": [[430]]}, [431] * 4),
        ({"bad_words_ids": [[429, 430], [430, 430, 430]]}, [431, 430, 430, 431]),
        ({"stop_strings": ["bb"]}, [430, 430]),
    ],
)
def test_what_the_config_forbids_is_never_written(configured, config, written):
    result = configured(**config).generate([2, 429], max_new_tokens=4, **preferring(430, 431))
    assert result.token_ids == written


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"top_k": 5}, {"top_k": 0}])
def test_suppressing_the_likeliest_token_is_as_a_bias_against_it(configured, sampling):
    options = {"temperature": 0.5, "seed": 1, "max_new_tokens": 8} | sampling
    favourite = shared_model(NAME).generate([2, 429], **options).token_ids[0]
    expected = shared_model(NAME).generate([2, 429], logit_bias={favourite: -math.inf}, **options)
    result = configured(suppress_tokens=[favourite]).generate([2, 429], **options)
    assert result.token_ids == expected.token_ids


@pytest.mark.parametrize("config", [{"max_new_tokens": 3}, {"max_length": 5}])
def test_the_configs_limit_is_a_default(configured, config):
    model = configured(**config)
    assert len(model.generate([2, 429], **preferring(430)).token_ids) == 3
    assert len(model.generate([2, 429], max_new_tokens=6, **preferring(430)).token_ids) == 6


def test_the_configs_least_length_gives_way_to_the_callers_limit(configured):
    model, options = configured(min_new_tokens=3), {"logit_bias": {106: 200, 430: 100}}
    assert model.generate([2], **options).token_ids == [430, 430, 430, 106]
    assert model.generate([2], max_new_tokens=2, **options).token_ids == [430, 430]


def test_each_key_that_is_ignored_has_its_own_warning(configured):
    config = {"do_sample": True, "typical_p": 0.9, "sequence_bias": [[[5], -1.0]], "min_length": 0}
    with pytest.warns(genloop.GenloopWarning) as warned:
        configured(**config, guidance_scale=1.0, use_cache=True, transformers_version="5")
    assert [str(w.message).split("'")[-2] for w in warned] == ["sequence_bias", "typical_p"]


@pytest.mark.parametrize("key", ["suppress_tokens", "bad_words_ids", "max_new_tokens"])
def test_a_bad_value_is_named(configured, key):
    with pytest.raises(genloop.ModelError, match=key):
        configured(**{key: ["a"]})
