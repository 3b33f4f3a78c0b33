"""LoRA adapters, merged as a checkpoint is converted. The expected logits are PEFT's."""

import json
import os
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import genloop
from genloop.api.model import runtime_of
from genloop.bench.first_load import ResolvedModel
from genloop.bench.job import BenchJob
from genloop.bench.sweep import Arm, PreparedArm, RowShape
from genloop_models.checkpoint.safetensors import Checkpoint
from genloop_models.convert import matrix
from genloop_models.source import hub
from genloop_models.source.opening import list_files
from support import (
    DATA,
    assert_close,
    case_images,
    cases,
    check_case,
    copy_package,
    edit_json,
    fresh_model,
    shared_model,
)

ADAPTERS, BASE = DATA / "adapters", DATA / "checkpoints" / "gemma4-dense"
SMALL, EDGE = ADAPTERS / "dense-rslora", DATA / "checkpoints" / "gemma4-edge"
PREFIX = "base_model.model.model.language_model."
Q = f"{PREFIX}layers.0.self_attn.q_proj"


def tuned(source=BASE, **options):
    return fresh_model(source, precision="fp32", **options)


def logits(model, case):
    with model.generator() as generator:
        generator.append(case["prompt_ids"])
        return generator.logits()


def assert_is_tuned(model):
    case = cases(SMALL)["window_x5"]
    assert_close(logits(model, case), case["prompt_logits"])


def configure(folder, **settings):
    edit_json(folder / "adapter_config.json", lambda config: config.update(settings))


def edit_tensors(folder, edit):
    (path,) = folder.glob("*.safetensors")
    tensors = safetensors.numpy.load(path.read_bytes())
    edit(tensors)
    path.write_bytes(safetensors.numpy.save(tensors))


def train_further(folder):
    """Change an adapter's weights, keeping its file's size and modification time."""
    before = (folder / "adapter_model.safetensors").stat()
    name = f"{Q}.lora_B.weight"
    edit_tensors(folder, lambda tensors: tensors.update({name: -tensors[name]}))
    os.utime(folder / "adapter_model.safetensors", ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.fixture
def adapter(tmp_path):
    return Path(shutil.copytree(SMALL, tmp_path / "adapter"))


@pytest.mark.parametrize("name", ["dense-lora", "dense-rslora"])
def test_tokens_and_logits_are_pefts(name):
    model = shared_model(BASE, precision="fp32", adapter=ADAPTERS / name)
    for case in cases(ADAPTERS / name).values():
        check_case(model, case)


@pytest.mark.parametrize("name", ["edge-dora", "edge-tables", "moe-experts"])
def test_rarer_settings_give_pefts_logits(name, monkeypatch):
    monkeypatch.setattr(matrix, "CHUNK_ELEMENTS", 2_500)  # Pieces then end inside a matrix.
    base = DATA / "checkpoints" / f"gemma4-{name.split('-')[0]}"
    case = cases(ADAPTERS / name)["long"]
    assert_close(logits(tuned(base, adapter=ADAPTERS / name), case), case["prompt_logits"])


def test_the_base_stays_as_it_was():
    shared_model(BASE, precision="fp32", adapter=SMALL)
    case = cases(SMALL)["short"]
    assert_close(logits(shared_model(BASE, precision="fp32"), case), case["base_prompt_logits"])


def test_an_adapter_finds_its_base(adapter, tmp_path):
    shutil.copyfile(BASE / "config.json", adapter / "config.json")  # Some trainers save this too.
    with pytest.raises(genloop.ModelError, match="adapter of 'gemma4-dense'.*--adapter"):
        tuned(adapter)
    shutil.copytree(BASE, tmp_path / "gemma4-dense")
    assert_is_tuned(tuned(adapter))


def test_an_adapter_beside_the_weights_is_applied_and_only_once(adapter):
    shutil.copytree(BASE, adapter, dirs_exist_ok=True)
    assert_is_tuned(tuned(adapter))
    assert_is_tuned(tuned(adapter, adapter=adapter))
    with pytest.raises(genloop.ArgumentError, match="has an adapter of its own"):
        tuned(adapter, adapter=SMALL)


def test_both_may_be_on_the_hub(adapter, monkeypatch):
    repositories, fetched = {"me/tuned": adapter, "some/base@v2": BASE}, []

    def fetch(hub_id, purpose, choose):
        folder, chosen = repositories[hub_id], []
        choose(list_files(folder), lambda names: chosen.extend(names) or folder)
        fetched.extend(chosen)
        return folder, chosen

    monkeypatch.setattr(hub, "fetch", fetch)
    (adapter / "optimizer.safetensors").touch()
    configure(adapter, base_model_name_or_path="some/base", revision="v2")
    for source, given in (("me/tuned", None), ("some/base@v2", "me/tuned")):
        model = genloop.load(source, adapter=given, provider="cpu", precision="fp32")
        assert_is_tuned(model)
        assert runtime_of(model).package.adapter.name == "me/tuned"
    assert "optimizer.safetensors" not in fetched
    configure(adapter, base_model_name_or_path=str(BASE))
    with pytest.raises(genloop.ModelError, match="neither a checkpoint's folder nor a Hub id"):
        genloop.load("me/tuned", provider="cpu")


def test_its_chat_template_replaces_the_bases(adapter):
    settings = json.loads((BASE / "tokenizer_config.json").read_text("utf-8"))
    settings["chat_template"] = "{% for m in messages %}Q: {{ m.content }} A:{% endfor %}"
    (adapter / "tokenizer_config.json").write_text(json.dumps(settings), "utf-8")
    model = tuned(adapter=adapter)
    assert model.decode(model.encode([{"role": "user", "content": "hi"}])) == "Q: hi A:"


def test_a_tokenizer_with_no_template_keeps_the_bases(adapter, tmp_path):
    base = Path(shutil.copytree(BASE, tmp_path / "base"))
    template = (base / "chat_template.jinja").read_text("utf-8")
    (base / "chat_template.jinja").unlink()
    shutil.copyfile(base / "tokenizer_config.json", adapter / "tokenizer_config.json")
    edit_json(adapter / "tokenizer_config.json", lambda s: s.update(chat_template=None))
    edit_json(base / "tokenizer_config.json", lambda s: s.update(chat_template=template))
    expected = shared_model(BASE, precision="fp32").encode("hi")
    assert tuned(base, adapter=adapter).encode("hi") == expected


def rename_tensors(folder, pattern, replacement):
    def rename(tensors):
        for name in list(tensors):
            tensors[re.sub(pattern, replacement, name)] = tensors.pop(name)

    edit_tensors(folder, rename)


@pytest.mark.parametrize(
    ("name", "pattern", "replacement"),
    [
        ("edge-dora", r"lora_[AB]|vector", r"\g<0>.default"),
        ("edge-dora", r"lora_magnitude_vector", r"\g<0>.default.weight"),
        ("edge-tables", r"lora_(embedding_)?[AB]", r"\g<0>.mine"),
        ("edge-tables", r"projection_norm", r"\g<0>.modules_to_save.default"),
    ],
)
def test_keys_may_hold_the_adapters_name(tmp_path, name, pattern, replacement):
    rename_tensors(adapter := copy_package(ADAPTERS / name, tmp_path / name), pattern, replacement)
    case = cases(ADAPTERS / name)["long"]
    assert_close(logits(tuned(EDGE, adapter=adapter), case), case["prompt_logits"])


def test_keys_and_values_of_a_kv_shared_layer_are_skipped(tmp_path):
    adapter = copy_package(ADAPTERS / "edge-dora", tmp_path / "adapter")
    last = json.loads((EDGE / "config.json").read_text())["text_config"]["num_hidden_layers"] - 1
    shared = f"{PREFIX}layers.{last}.self_attn"
    factors = {f"{shared}.{p}_proj.lora_{f}.weight": np.ones((2, 2)) for p in "kv" for f in "AB"}
    edit_tensors(adapter, lambda tensors: tensors.update(factors))
    case = cases(ADAPTERS / "edge-dora")["long"]
    assert_close(logits(tuned(EDGE, adapter=adapter), case), case["prompt_logits"])


def test_an_encoders_matrix_is_merged_under_its_parents_name_too(adapter, tmp_path):
    module = "model.vision_tower.encoder.layers.0.self_attn.q_proj.linear"
    merged = copy_package(EDGE, tmp_path / "merged")
    base = copy_package(merged, tmp_path / "base")
    weight = Checkpoint(base).entries[f"{module.removeprefix('model.')}.weight"]
    random = np.random.default_rng(0)
    a, b = (random.normal(0, 0.2, size) for size in ((2, weight.shape[1]), (weight.shape[0], 2)))
    factors = {f"base_model.model.{module}.lora_{n}.weight": f for n, f in (("A", a), ("B", b))}
    safetensors.numpy.save_file(factors, adapter / "adapter_model.safetensors")
    edit_tensors(merged, lambda t: t.update({weight.name: t[weight.name] + 3 * b @ a}))

    def image_logits(model):
        case = cases(base)["image"]
        with model.generator(images=case_images(case)) as generator:
            generator.append(case["prompt_ids"])
            return generator.logits()

    expected = image_logits(tuned(merged))
    for target in ("q_proj", "q_proj.linear"):  # As Unsloth names it, and as PEFT does.
        settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 6, "target_modules": [target]}
        (adapter / "adapter_config.json").write_text(json.dumps(settings))
        assert_close(image_logits(tuned(base, adapter=adapter)), expected)
    assert np.abs(expected - cases(base)["image"]["prompt_logits"]).max() > 0.01


def test_an_encoder_may_be_named_as_before_or_be_missing(adapter, tmp_path):
    """Published Gemma 3 checkpoints have a `vision_model` that transformers no longer has."""
    layer = "encoder.layers.0.self_attn.q_proj"
    factors = {"lora_A.weight": np.ones((8, 4)), "lora_B.weight": np.ones((4, 8))}
    named = {f"base_model.model.model.vision_tower.{layer}.{k}": v for k, v in factors.items()}
    edit_tensors(adapter, lambda tensors: tensors.update(named))
    assert_is_tuned(tuned(adapter=adapter))
    base = shutil.copytree(BASE, tmp_path / "base")
    old = {f"vision_tower.vision_model.{layer}.weight": np.ones((4, 4))}
    edit_tensors(base, lambda tensors: tensors.update(old))
    with pytest.warns(genloop.GenloopWarning, match="does not use, first vision_tower"):
        assert_is_tuned(tuned(base, adapter=adapter))


def test_settings_that_peft_ignores_are_ignored(adapter):
    notes = {"unsloth_training_method": "lora", "use_gradient_checkpointing": True}
    configure(adapter, fan_in_fan_out=True, loftq_config={"loftq_bits": 4}, **notes)
    assert_is_tuned(tuned(adapter=adapter))


def test_a_variant_from_a_later_peft_is_refused(adapter):
    configure(adapter, peft_version="0.99.0", unsloth_training_method="lora", use_new_lora=False)
    assert_is_tuned(tuned(adapter=adapter))
    configure(adapter, use_new_lora=True)
    with pytest.raises(genloop.ModelError, match="use_new_lora"):
        tuned(adapter=adapter)


def test_more_training_is_a_new_conversion_and_another_model(adapter, tmp_path):
    case, before = cases(SMALL)["short"], tuned(adapter=adapter)
    generator = before.generator()
    generator.append(case["prompt_ids"])
    generator.logits()
    generator.save(tmp_path / "state")
    moved = shared_model(BASE, precision="fp32", adapter=SMALL)
    assert moved.restore(tmp_path / "state").tokens == case["prompt_ids"]

    train_further(adapter)
    after = tuned(adapter=adapter)
    assert np.abs(logits(after, case) - case["prompt_logits"]).max() > 0.1
    runtime = runtime_of(after)
    for converter in (runtime.package.converter_id, "that of a later genloop"):
        runtime.package = replace(runtime.package, converter_id=converter)
        with pytest.raises(genloop.ArgumentError, match="saved from another model"):
            after.restore(tmp_path / "state")


@pytest.mark.parametrize("as_model", [False, True])
def test_a_batch_job_is_not_resumed_with_another_adapter(cli, adapter, tmp_path, as_model):
    configure(adapter, base_model_name_or_path=str(BASE))
    (tmp_path / "in.jsonl").write_text('{"prompt": "hi"}\n')
    model = ["-m", adapter] if as_model else ["-m", BASE, "--adapter", adapter]
    command = ["batch", tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl", *model]
    command += ["--provider", "cpu", "--precision", "fp32", "--max-new-tokens", 1]
    assert cli(*command)[0] == 0
    assert "Resuming" in cli(*command)[2]
    train_further(adapter)
    status, _, errors = cli(*command)
    assert status != 0
    assert "Resuming" not in errors


def test_convert_writes_a_package_that_needs_no_adapter(cli, tmp_path):
    output = tmp_path / "package"
    assert (
        cli("convert", BASE, "--adapter", SMALL, "-o", output, "-p", "fp32", "--provider", "cpu")[0]
        == 0
    )
    assert_is_tuned(fresh_model(output))
    for source in (output, output / "model.onnx"):
        with pytest.raises(genloop.ModelError, match="cannot be merged into an ONNX package"):
            fresh_model(source, adapter=SMALL)
    shutil.copyfile(SMALL / "adapter_config.json", output / "adapter_config.json")
    for source in (output, output / "model.onnx"):
        with pytest.raises(genloop.ModelError, match="holds an adapter"):
            fresh_model(source)


def test_bench_measures_the_converted_package():
    job = BenchJob("genloop", str(BASE), {"adapter": str(SMALL), "precision": "fp32", "threads": 1})
    setup = ResolvedModel("cpu", "converted/model.onnx", "converted", 128, False, 0, {})
    measured = PreparedArm(Arm("tuned", job, ""), setup).make_job(RowShape(1, 4, 4, None))
    assert (measured.source, measured.load) == (setup.source, {"provider": "cpu", "threads": 1})


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("peft_type", "IA3"),
        ("task_type", "SEQ_CLS"),
        ("bias", "all"),
        ("lora_bias", True),
        ("init_lora_weights", "pissa"),
        ("layer_replication", [[0, 2], [1, 3]]),
        ("trainable_token_indices", [200]),
        ("alora_invocation_tokens", [105]),
        ("use_qalora", True),
        ("kasa_config", {"on": True}),
        ("r", 0),
        ("lora_alpha", "16"),
        ("lora_alpha", None),
        ("alpha_pattern", {"(.*)*x": 2}),
        ("alpha_pattern", {"(": 2}),
        # These are implemented, but the tensors were not saved with them.
        ("use_dora", True),
        ("rank_pattern", {"q_proj": 4}),
        ("modules_to_save", ["lm_head"]),
        ("modules_to_save", ["input_layernorm"]),
        ("target_modules", ["q_proj"]),
        ("exclude_modules", ["v_proj"]),
        ("layers_to_transform", 0),
    ],
)
def test_a_setting_that_cannot_be_followed_is_named(adapter, setting, value):
    configure(adapter, **{setting: value})
    with pytest.raises(genloop.ModelError, match=setting):
        tuned(adapter=adapter)


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        (f"{Q}.lora_B.weight", None, "q_proj.lora_A.weight' comes without lora_B"),
        (f"{Q}.lora_B.weight", np.ones((65, 8)), r"has shape \[65, 8\], not \[64, 8\]"),
        (f"{Q}.lora_B.weight", np.full((64, 8), np.nan), "lora_B.weight' holds NaN"),
        (f"{Q}.lora_B.weight", np.ones((64, 8), np.int8), "is I8"),
        (f"{Q}.lora_E", np.ones(8), "lora_E' has no place"),
        (f"{Q}.lora_magnitude_vector", np.ones(64), "use_dora is off"),
        (f"{PREFIX}embed_tokens.weight", np.ones((520, 64)), "resized table"),
    ],
)
def test_a_tensor_that_cannot_be_used_is_named(adapter, name, values, message):
    edit_tensors(adapter, lambda t: t.pop(name) if values is None else t.update({name: values}))
    with pytest.raises(genloop.ModelError, match=message):
        tuned(adapter=adapter)


def test_an_adapter_of_another_model_is_refused():
    with pytest.raises(genloop.ModelError, match="has no place in"):
        tuned(adapter=ADAPTERS / "moe-experts")


def test_a_change_to_a_part_that_is_left_out_is_a_warning(adapter, tmp_path):
    base = shutil.copytree(BASE, tmp_path / "base")
    name, bias = "model.video_tower.bias", np.ones(8)
    edit_tensors(base, lambda tensors: tensors.update({name: bias}))
    edit_tensors(adapter, lambda tensors: tensors.update({f"base_model.model.{name}": bias}))
    with pytest.warns(genloop.GenloopWarning, match="does not use, first video_tower"):
        assert_is_tuned(tuned(base, adapter=adapter))


def test_what_is_no_adapter_is_refused(adapter):
    with pytest.raises(genloop.ArgumentError, match="adapter must be text"):
        tuned(adapter=[adapter])
    with pytest.raises(genloop.ModelError, match="The adapter .*absent does not exist"):
        tuned(adapter=adapter / "absent")
    with pytest.raises(genloop.ModelError, match="is no adapter"):
        tuned(adapter=BASE)
    (adapter / "adapter_model.safetensors").rename(adapter / "adapter_model.bin")
    with pytest.raises(genloop.ModelError, match="does not read adapter_model.bin"):
        tuned(adapter=adapter)


def test_a_drafters_adapter_is_not_ignored(adapter):
    shutil.copytree(DATA / "assistants" / "dense", adapter, dirs_exist_ok=True)
    with pytest.raises(genloop.ModelError, match="which a drafter cannot take"):
        tuned(drafter=adapter)
