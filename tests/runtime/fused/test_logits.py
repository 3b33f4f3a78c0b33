"""The kernels' logits, against float32 on the CPU and against their own in other steps."""

import numpy as np
import pytest

import fusing
import genloop
import lossless
from genloop.api.model import runtime_of
from genloop.engine.direct import compute_pending
from genloop.runtime.loading import LoadOptions
from genloop.runtime.runtime import Runtime
from support import DATA, cases, fresh_model, random_tokens

# The kernels compute in float32, so what remains is the rounding of the cache and of constants.
LIMITS = {"float16": 2e-3, "bfloat16": 0.015}
TWO_LAYERS = {"num_hidden_layers": 2, "layer_types": ("sliding_attention", "full_attention")}
# Gemma-4 26B-A4B's own sizes, but for the number of layers and of experts.
REAL_WIDTHS = TWO_LAYERS | {
    **lossless.REAL_HEADS,
    "hidden_size": 2816,
    "intermediate_size": 2112,
    "moe_intermediate_size": 704,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_global_key_value_heads": 2,
    "num_experts": 8,
}
# More query heads than a block serves, and a window of several tiles.
WIDE_GROUPS = TWO_LAYERS | {
    "num_attention_heads": 12,
    "num_key_value_heads": 1,
    "sliding_window": 40,
}
MODELS = {
    "edge-int4": ("gemma4-edge", "int4", {}),
    "experts-int4": ("gemma4-moe", "int4", TWO_LAYERS | lossless.REAL_HEADS),
    "experts-int8": ("gemma4-moe", "int8", TWO_LAYERS | {"moe_intermediate_size": 64}),
    "experts-bf16": ("gemma4-moe", "bf16", TWO_LAYERS),
    "wide-groups-fp16": ("gemma4-dense", "fp16", WIDE_GROUPS | lossless.REAL_HEADS),
    "gemma3-int8": ("gemma3", "int8", {}),
    "wide-head-int4": ("gemma4-edge", "int4", {"head_bits": 8}),
    "llama-int4": ("llama", "int4", {}),
    # With 99 KiB of shared memory, a row of its last matrix has no room for a sum of each unit.
    "long-rows-fp16": ("llama", "fp16", {"num_hidden_layers": 1, "intermediate_size": 19200}),
    "qwen3-fp16": ("qwen3", "fp16", {}),
}
ONLY_ON_A_GPU = {  # The host would take minutes.
    "experts-real-widths": ("gemma4-moe", "int4", REAL_WIDTHS),
    "dense-31b-widths": (
        "gemma4-dense",
        "int4",
        TWO_LAYERS | lossless.REAL_HEADS | {"hidden_size": 5376, "intermediate_size": 21504},
    ),
    "edge-real-heads": ("gemma4-edge", "int4", lossless.REAL_HEADS),
}


def float32_logits(source, precision, tokens):
    options = LoadOptions("cpu", rewrite=False, precision=precision, rounds_activations=False)
    with genloop.Model(Runtime(source, options)) as reference:
        return fusing.logits_in_steps_of(len(tokens), reference, tokens)


@pytest.mark.parametrize("name", MODELS | ONLY_ON_A_GPU)
def test_logits_match_float32_and_do_not_depend_on_the_step(device, checkpoint, name):
    if name in ONLY_ON_A_GPU and device == "host":
        pytest.skip("too large for the host")
    like, precision, changes = (MODELS | ONLY_ON_A_GPU)[name]
    source = checkpoint(like, 8 if precision == "int8" else 4, **changes)
    count = 72 if "wide" in name or device == "cuda" else 11 if "long-rows" in name else 40
    # In this model's first text, rounding reroutes token 18 of 72, and so changes most logits.
    seeds = range(3 if (name, device) == ("experts-int4", "cuda") else 1)
    texts = [random_tokens(count, seed) for seed in seeds]

    def logits_in_steps_of(size, model):
        return np.concatenate([fusing.logits_in_steps_of(size, model, text) for text in texts])

    with fusing.load(device, source, precision=precision, prefill_chunk=11) as model:
        # Gemma-3 adds 1 to its norms' weights, and converting rounds that. So its reference is the
        # converted graph itself, which the CPU widens to float32.
        original = (
            (runtime_of(model).package.folder, None) if like == "gemma3" else (source, "fp32")
        )
        exact = np.concatenate([float32_logits(*original, text) for text in texts])
        logits = logits_in_steps_of(1, model)
        # At the median, since rounding may reroute a token to other experts.
        error = np.median(lossless.errors_by_position(logits, exact))
        assert error < LIMITS[runtime_of(model).plan.activation_dtype]
        # Eleven tokens take a pass of eight and one of three.
        assert np.array_equal(logits_in_steps_of(11, model), logits)
    if device == "cuda":
        with fresh_model(source, provider="cuda", precision=precision, fused_decode=False) as model:
            unfused = logits_in_steps_of(1, model)
        print(name, error, theirs := np.median(lossless.errors_by_position(unfused, exact)))
        assert error <= theirs


@pytest.mark.parametrize("like", ["mistral", "gemma4-moe"])
def test_a_batch_gives_each_sequence_its_own_logits_and_moves_none(device, checkpoint, like):
    changes = TWO_LAYERS | lossless.REAL_HEADS if like == "gemma4-moe" else {}
    prompts = [random_tokens(length, length) for length in (1, 3, 4, 5, 6, 7, 9, 15, 16, 21)]
    with fusing.load(device, checkpoint(like, 4, **changes), precision="int4") as model:
        engine = runtime_of(model).engine
        sequences = [fusing.computed(model, prompt) for prompt in prompts]
        alone = []
        for sequence in sequences:
            sequence.append(200)
            compute_pending(engine, [sequence])
            alone.append(sequence.prediction.logits())
        moved = [sequence.cache.stats().moved_bytes for sequence in sequences]
        for count in (2, 10):
            for sequence in sequences[-count:]:
                sequence.truncate(len(sequence.tokens) - 1)
                sequence.append(200)
            compute_pending(engine, sequences[-count:])
            assert len({id(sequence.prediction.outputs) for sequence in sequences[-count:]}) == 1
            assert np.array_equal([own.prediction.logits() for own in sequences], alone)
        assert [sequence.cache.stats().moved_bytes for sequence in sequences] == moved


def test_a_converted_checkpoint_matches_transformers(device):
    folder = DATA / "checkpoints" / "gemma4-dense"
    case = cases(folder)["window"]
    with fusing.load(device, folder, precision="fp16") as model:
        tokens = [*case["prompt_ids"], *case["generated_ids"][:-1]]
        logits = fusing.logits_in_steps_of(8, model, tokens)[[len(case["prompt_ids"]) - 1, -1]]
    expected = np.array([case["prompt_logits"], case["last_logits"]])
    assert lossless.errors_by_position(logits, expected).max() < 0.01


@pytest.mark.parametrize("vocabulary", [512, 5003])
def test_candidates_are_the_largest_logits_in_order(device, checkpoint, vocabulary):
    with fusing.load(
        device, checkpoint("mistral", vocab_size=vocabulary), precision="int4"
    ) as model:
        for length in (1, 5, 12):
            prediction = fusing.computed(model, random_tokens(length)).prediction
            (ids, values), logits = prediction.candidates, prediction.logits()
            assert len(logits) == vocabulary
            assert ids.tolist() == np.argsort(-logits, kind="stable")[:128].tolist()
            assert np.array_equal(values, logits[ids])


def test_logits_that_are_read_late_are_still_their_own(small):
    first = fusing.computed(small, random_tokens(9)).prediction
    for seed in range(1, 9):
        fusing.computed(small, random_tokens(3, seed))
    again = fusing.computed(small, random_tokens(9)).prediction
    assert np.array_equal(first.logits(), again.logits())


def test_a_tied_table_is_on_the_device_once(pair):
    model = pair[0]
    addresses = runtime_of(model).decoder.fused.model.weights.addresses
    places = [
        (w.path, w.offset, address)
        for w, address in addresses.items()
        if w.layout == "plain" and w.path
    ]
    assert len({place[:2] for place in places}) == len(set(places)) < len(places)
