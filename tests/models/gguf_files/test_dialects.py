"""Files from llama.cpp's converter, and as ollama lays them out, against transformers."""

import json
import re
import shutil

import numpy as np
import pytest

import genloop
import ggufs
import lossless
from assistants import DENSE, TARGETS, check_drafts, propose
from genloop.api.model import runtime_of
from sounds import AUDIO, EDGE, audio_cases, clip, expected_features, features
from support import DATA, assert_close, cases, check_case, fresh_model, random_tokens, shared_model

FILES = DATA / "gguf"
PICTURE = DATA / "images" / "rgb.png"


@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma3"])
def test_each_family_gives_its_checkpoints_logits(name, tmp_path):
    source = FILES / f"{name}.gguf"
    if name == "gemma3":  # No published size has these, so llama.cpp's converter leaves them out.
        keys = {"gemma3.attention.sliding_window_pattern": 3, "gemma3.attention.scale": 24**-0.5}
        source = ggufs.changed(source, tmp_path / "model.gguf", keys)
    with fresh_model(source, prefill_chunk=8) as model:
        for case in cases(DATA / "families" / name).values():
            check_case(model, case)


def check_media(model, folder):
    for name in "ab":
        assert_close(features(model, clip(folder, f"{name}.wav")), expected_features(folder, name))
    for case, paths in audio_cases(folder):
        check_case(model, case, audio=paths)
    options = {"images": [PICTURE], "max_new_tokens": 1, "temperature": 0, "logprobs": 5}
    own, original = (
        own.generate("What is this?", **options)
        for own in (model, shared_model(folder, precision="fp32"))
    )
    assert own.usage.prompt_tokens == original.usage.prompt_tokens > 20
    assert own.logprobs[0].logprob == pytest.approx(original.logprobs[0].logprob, abs=1e-4)


@pytest.mark.parametrize(
    ("name", "folder"), [("audio-edge", EDGE), ("mixed-unified", AUDIO / "mixed-unified")]
)
def test_an_mmproj_beside_the_model_gives_images_and_audio(name, folder):
    with fresh_model(FILES / name / "model.gguf") as model:
        check_media(model, folder)


def test_another_models_mmproj_is_passed_over(tmp_path):
    folder = shutil.copytree(FILES / "audio-edge", tmp_path / "models")
    shutil.copy(FILES / "mixed-unified" / "mmproj-BF16.gguf", folder)
    with fresh_model(folder) as model:
        assert_close(features(model, AUDIO / "a.wav"), expected_features(EDGE, "a"))
    (folder / "mmproj-F32.gguf").unlink()
    with pytest.warns(genloop.GenloopWarning, match="another model's mmproj"):
        fresh_model(folder).close()


def as_ollama_writes(source, path):
    """Write a model as ollama does: one file, with its own audio tensor names and no template."""
    metadata, tensors = ggufs.read(source)
    for encoders in source.glob("mmproj*"):
        own_metadata, own = ggufs.read(encoders)
        keys = (key for key in own_metadata if re.match(r"clip\.(vision|audio)\.(?!proj)", key))
        metadata |= {key.replace("clip", "gemma4"): own_metadata[key] for key in keys}
        for name, tensor in own.items():
            for old, new in (
                (r"^(a\.blk\.\d+)\.ln2", r"\1.layer_pre_norm"),
                (r"^(a\.blk\.\d+)\.attn_pre_norm", r"\1.ln1"),
                (r"^(a\.blk\.\d+)\.attn_post_norm", r"\1.ln2"),
                (r"attn_k_rel", "linear_pos"),
                (r"^a\.pre_encode\.out", "mm.a.fc"),
                (r"^a\.input_projection", "a.pre_encode.out"),
            ):
                name = re.sub(old, new, name)
            tensors[name] = tensor
        tensors["v.clamp_data"] = "F32", np.zeros(32, np.float32)
    for name in [name for name in tensors if "ffn_gate_up_exps" in name]:
        kind, both = tensors.pop(name)
        for half, data in zip(("gate", "up"), np.split(both, 2, axis=1), strict=True):
            tensors[name.replace("gate_up", half)] = kind, data
        layer = name.partition("ffn")[0]
        scales = tensors.pop(f"{layer}ffn_down_exps.scale")
        tensors[f"{layer}ffn_gate_inp.per_expert_scale"] = scales
    vocabulary = {"model": "llama", "pre": "gemma4", "eos_token_ids": [1, 106]}
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    unwritten = "tokenizer.chat_template", "tokenizer.ggml.add_space_prefix"
    return ggufs.write(path, metadata | dict.fromkeys(unwritten), tensors)


def test_ollamas_file_holds_the_encoders_too(tmp_path):
    with fresh_model(as_ollama_writes(FILES / "audio-edge", tmp_path / "blob")) as model:
        check_media(model, EDGE)


def test_ollamas_file_still_reads_text_if_its_encoders_are_unknown(tmp_path):
    whole = as_ollama_writes(FILES / "audio-edge", tmp_path / "whole")
    source = ggufs.changed(whole, tmp_path / "blob", tensors={"a.blk.1.ln1.weight": None})
    with pytest.warns(genloop.GenloopWarning, match="read only text.*layers.1.norm_pre_attn"):
        model = fresh_model(source)
    with model:
        assert_close(*(lossless.stepwise_logits(own) for own in (source, whole)))
        assert not runtime_of(model).package.graphs.audio


def test_quantised_encoders_and_tables_keep_their_weights(tmp_path):
    source = ggufs.quantised(FILES / "audio-edge" / "model.gguf", tmp_path, "Q4_1")
    ggufs.quantised(FILES / "audio-edge" / "mmproj-F32.gguf", tmp_path, "Q8_0")
    found = []
    for precision in (None, "fp32"):
        with ggufs.loaded(source, precision=precision, rounds_activations=False) as model:
            generator = model.generator(images=[PICTURE], audio=[AUDIO / "a.wav"])
            generator.append([2, 507, 200, 508, *random_tokens(20)])
            found.append(generator.logits())
    assert_close(*found)


def test_ollamas_experts_are_joined_and_stay_exact(tmp_path):
    source = as_ollama_writes(ggufs.MOE, tmp_path / "blob")
    assert np.array_equal(*map(lossless.stepwise_logits, (source, ggufs.MOE)))


def test_ollamas_gemma4_gets_a_template_that_knows_tools(tmp_path):
    schema = {"type": "object", "properties": {"type": {"type": "string"}}, "required": ["type"]}
    tool = {"name": "find", "description": "Finds", "parameters": schema}
    call = {"name": "find", "arguments": json.dumps({"type": "inn", "n": [1, True]})}
    messages = [
        {"role": "system", "content": "Be brief"},
        {"role": "user", "content": "Where?"},
        {"role": "assistant", "tool_calls": [{"id": "a", "type": "function", "function": call}]},
        {"role": "tool", "tool_call_id": "a", "content": "Oslo"},
        {"role": "assistant", "content": "In Oslo"},
        {"role": "user", "content": "Thanks"},
    ]
    with fresh_model(as_ollama_writes(ggufs.MOE, tmp_path / "blob")) as model:
        ids = model.encode(messages, tools=[{"type": "function", "function": tool}])
        assert runtime_of(model).codec.tokenizer.decode(ids, skip_special=False) == (
            "<bos><|turn>system\nBe brief<|tool>declaration:find{description:'Finds',parameters:{"
            "properties:{type:{type:'STRING'}},required:['type'],type:'OBJECT'}}<tool|><turn|>\n"
            "<|turn>user\nWhere?<turn|>\n<|turn>model\n"
            "<|tool_call>call:find{n:[1,true],type:'inn'}<tool_call|>"
            "<|tool_response>response:find{value:'Oslo'}<tool_response|>In Oslo<turn|>\n"
            "<|turn>user\nThanks<turn|>\n<|turn>model\n<|channel>thought\n<channel|>"
        ).replace("'", '<|"|>')


def test_ollamas_gemma3_gets_a_template(tmp_path):
    keys = {"tokenizer.chat_template": None, "tokenizer.ggml.eos_token_ids": [1, 106]}
    with fresh_model(ggufs.changed(FILES / "gemma3.gguf", tmp_path / "blob", keys)) as model:
        assert model.decode(model.encode("Hi", system="Be brief")).strip() == (
            "<start_of_turn>user\nBe brief\n\nHi<end_of_turn>\n<start_of_turn>model"
        )


def test_fused_queries_keys_and_values_are_taken_apart(tmp_path):
    tensors = ggufs.read(FILES / "llama.gguf")[1]
    for layer, kind in ((layer, kind) for layer in range(2) for kind in ("weight", "bias")):
        parts = [tensors.pop(f"blk.{layer}.attn_{letter}.{kind}") for letter in "qkv"]
        tensors[f"blk.{layer}.attn_qkv.{kind}"] = parts[0][0], np.concatenate([p[1] for p in parts])
    source = ggufs.write(tmp_path / "model.gguf", ggufs.read(FILES / "llama.gguf")[0], tensors)
    with fresh_model(source) as model:
        check_case(model, cases(DATA / "families" / "llama")["long"])


def test_an_assistant_drafts_as_transformers_does():
    with fresh_model(TARGETS[DENSE], precision="fp32", drafter=FILES / "assistant.gguf") as model:
        assert check_drafts(model, DENSE, "window", steps=20) > 0.95
    with pytest.raises(genloop.ModelError, match=r"assistant\.gguf is a Gemma 4 assistant"):
        fresh_model(FILES / "assistant.gguf")
    with pytest.raises(genloop.ModelError, match="is of type 'llama'"):
        fresh_model(TARGETS[DENSE], drafter=FILES / "llama.gguf")


def test_an_assistant_and_its_target_may_have_offsets(tmp_path):
    target, assistant = ggufs.pair(tmp_path)
    tokens, found = random_tokens(40), []
    for precision in (None, "fp32"):
        options = {"precision": precision, "drafter": assistant, "rounds_activations": False}
        with ggufs.loaded(target, **options) as model, model.generator(speculate=False) as own:
            own.append(tokens[:20])
            found.append([])
            for token in tokens[20:]:
                own.logits()
                own._sequence.append(token)
                found[-1] += propose(model, own._sequence)
    assert found[0] == found[1]
    assert len(set(found[0])) > 20
