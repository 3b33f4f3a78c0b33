"""A file's tokenizer, template, stop ids and sampling settings."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ggufs
from genloop.api.model import runtime_of
from genloop.text.tokenizer import Tokenizer
from genloop_models.checkpoint.gguf.header import GgufHeader
from genloop_models.checkpoint.gguf.tokenizer import GgufVocabulary
from genloop_models.package.section import Section
from support import DATA, cases, fresh_model, shared_model

ORIGINAL = DATA / "checkpoints" / "gemma4-edge"
PIECES = (
    " ",
    "  ",
    "\n",
    "\n\n",
    "\t",
    "the",
    " model",
    "I'LL",
    "2026",
    "é",
    "<|turn>",
    "<|im_end|>",
)
TEXTS = st.lists(st.sampled_from(PIECES) | st.text(max_size=5), max_size=12).map("".join)


def tokenizer_of(folder, **keys):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    section = Section({"general.architecture": "llama"} | metadata, folder)
    content = GgufVocabulary(GgufHeader(folder, section, {})).tokenizer_json()
    (folder / "tokenizer.json").write_text(json.dumps(content), "utf-8")
    return Tokenizer(folder, len(content["model"]["vocab"]))


@given(TEXTS)
def test_gemma4s_ids_are_those_of_its_tokenizer_json(text):
    own, original = (
        runtime_of(shared_model(source)).codec.tokenizer for source in (ggufs.MOE, ORIGINAL)
    )
    assert own.special_tokens == original.special_tokens
    assert (ids := own.encode(text)) == original.encode(text)
    assert own.decode(ids) == original.decode(ids)


def test_a_chat_has_the_files_template_and_ends_at_its_turn():
    model, case = shared_model(ggufs.MOE), cases(ORIGINAL)["chat"]
    assert model.encode(case["messages"]) == case["prompt_ids"]
    assert runtime_of(model).package.stop_ids == (1, 50, 106)


@pytest.fixture(scope="module")
def smollm2(default_model, tmp_path_factory):
    original = json.loads((default_model / "tokenizer.json").read_text("utf-8"))
    ids, added = original["model"]["vocab"], {token["id"] for token in original["added_tokens"]}
    own = tokenizer_of(
        tmp_path_factory.mktemp("smollm2"),
        model="gpt2",
        pre="smollm",
        tokens=sorted(ids, key=ids.get),
        token_type=[3 if id_ in added else 1 for id_ in range(len(ids))],
        merges=original["model"]["merges"],
    )
    return own, Tokenizer(default_model, len(ids))


@given(TEXTS)
def test_smollm2s_ids_are_those_of_its_tokenizer_json(smollm2, text):
    own, original = smollm2
    assert (ids := own.encode(text)) == original.encode(text)
    assert own.decode(ids) == original.decode(ids)


@pytest.mark.parametrize(
    ("pre", "pieces"),
    [("gpt-2", ["1111"]), ("smollm", ["1"] * 4), ("llama-bpe", ["111", "1"]), ("qwen2", ["1"] * 4)],
)
def test_each_pre_tokenizer_cuts_digits_in_its_own_way(pre, pieces, tmp_path):
    tokens, merges = ["1", "11", "111", "1111", "a"], ["1 1", "11 11", "11 1"]
    tokenizer = tokenizer_of(tmp_path, model="gpt2", pre=pre, tokens=tokens, merges=merges)
    assert [tokens[id_] for id_ in tokenizer.encode("1111")] == pieces


def test_sentencepiece_joins_the_likeliest_pair_first(tmp_path):
    scored = {"<unk>": 0} | {f"<0x{byte:02X}>": 0 for byte in range(256)}
    scored |= {"▁": -9, "a": -9, "b": -9, "c": -9, "ab": -3, "bc": -2, "▁a": -4, "[PAD]": 0}
    keys = {"tokens": list(scored), "scores": list(map(float, scored.values()))}
    keys |= {"token_type": [2, *[6] * 256, *[1] * 7, 5], "unknown_token_id": 0}
    tokenizer = tokenizer_of(tmp_path, model="llama", **keys)
    ids = tokenizer.encode("abc ab!")
    assert [list(scored)[id_] for id_ in ids] == ["▁a", "bc", "▁", "ab", "<0x21>"]
    assert tokenizer.decode(ids) == "abc ab!"


def test_sampling_defaults_come_from_the_file(tmp_path):
    keys = {"general.sampling.temp": 0.7, "general.sampling.top_k": 64}
    with fresh_model(ggufs.changed(DATA / "gguf" / "qwen3.gguf", tmp_path / "a.gguf", keys)) as own:
        assert runtime_of(own).package.sampling_defaults == {"temperature": 0.7, "top_k": 64}
    assert runtime_of(shared_model(ggufs.MOE)).package.sampling_defaults == {"temperature": 0}
