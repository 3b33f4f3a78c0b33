"""Gemma 4's assistants in tests: the stored ones, random ones, and one written in NumPy."""

import json
from contextlib import contextmanager

import numpy as np
import safetensors.numpy

import lossless
from genloop.api.model import runtime_of
from genloop.decoder.floats import as_float32
from genloop.speculation.policy import DraftPolicy
from genloop_models.capabilities import Capabilities
from genloop_models.convert.graphs.assistant import build_assistant
from genloop_models.convert.recipe import Recipe
from genloop_models.families.assistant import read_assistant
from support import DATA, cases, random_tokens, sequence_of

ASSISTANTS = DATA / "assistants"
EDGE, DENSE = ASSISTANTS / "edge", ASSISTANTS / "dense"
TARGETS = {EDGE: DATA / "checkpoints" / "gemma4-edge", DENSE: DATA / "checkpoints" / "gemma4-dense"}
NEAR_TIE = 1e-3  # Of two tokens or centroids, in float32.


def propose(model, sequence, count=4):
    """Return the drafter's own proposal, whether or not the policy would ask for one."""
    return list(runtime_of(model).drafter.propose(sequence, count))


def _state_after_one_step(model):
    """Return the hidden state that onnxruntime's drafter left after a round of one step."""
    (buffers,) = runtime_of(model).decoder.drafter._buffers.values()
    _, _, buffer, offset, staged = buffers.tensors["hidden.1"]
    words = runtime_of(model).decoder.memory.read(buffer)
    return as_float32(np.ndarray(staged.shape, staged.dtype, words, offset)).copy()


def first_states(model, tokens):
    """Return the drafter's hidden state after one draft step, at every twentieth token."""
    found = []
    with model.generator(speculate=False) as generator:
        for end in range(19, len(tokens), 20):
            generator.append(tokens[len(generator.tokens) : end])
            generator.logits()
            sequence_of(generator).append(tokens[end])
            propose(model, sequence_of(generator), 1)
            found.append(_state_after_one_step(model))
    return np.array(found)


@contextmanager
def always_drafting(length=3):
    """Force drafts of this length. The policy would decline them, as tiny models gain nothing."""
    chosen = DraftPolicy.best_length, DraftPolicy.longest_draft
    DraftPolicy.best_length = lambda self, record, longest: min(length, longest)
    DraftPolicy.longest_draft = lambda self, position: self._limits.longest_draft(position)
    try:
        yield
    finally:
        DraftPolicy.best_length, DraftPolicy.longest_draft = chosen


def check_drafts(model, assistant, name, near_tie=NEAR_TIE, steps=47):
    """Check the drafts against transformers', and return the share that came before a near tie."""
    case, compared = cases(assistant)[name], 0
    with model.generator(speculate=False) as generator:
        generator.append(case["prompt_ids"])
        sequence = sequence_of(generator)
        for step, token in enumerate(case["generated_ids"][:steps]):
            generator.logits()
            sequence.append(token)
            # After a near tie, that draft and the later ones may differ.
            sure = int(np.logical_and.accumulate(case["draft_margins"][step] > near_tie).sum())
            drafts = propose(model, sequence)
            assert (len(drafts), drafts[:sure]) == (4, case["draft_ids"][step][:sure]), step
            compared += sure
    return compared / (4 * steps)


def random_assistant(folder, like, text=(), bits=None, **changes):
    """Write an assistant with random weights and the configuration of `like`, with changes.

    `text` changes its text model. With `bits`, its matrices lie on that quantisation grid.
    """
    config = json.loads((like / "config.json").read_text("utf-8")) | changes
    config["text_config"].update(text)
    recipe, random = Recipe.choose("fp32", Capabilities("cpu")), np.random.default_rng(0)
    tensors = {}
    for name, shape in build_assistant(read_assistant(config), recipe)[1].required_shapes.items():
        noise = random.standard_normal(shape, np.float32)
        values = 1 + 0.1 * noise if len(shape) < 2 else noise / np.float32(shape[-1] ** 0.5)
        if bits and len(shape) == 2:
            values = lossless._on_grid(shape, bits, 32, random).astype(np.float32)
        if "q_norm" in name:  # Large queries fix on one key, which magnifies any rounding.
            values *= 1.2 * shape[0] ** -0.5
        tensors[name] = random.permutation(shape[0]) if name.endswith("ordering") else values
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config), "utf-8")
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return folder


def lossless_pair(folder, like, bits, **text):
    """Write a target and its assistant, whose weights quantising leaves as they are."""
    target = lossless.write_checkpoint(TARGETS[like].name, folder / "target", bits, **text)
    own = text | {"hidden_size": 64, "intermediate_size": 128}
    width = text.get("hidden_size", 64)
    return target, random_assistant(folder / "own", like, own, bits, backbone_hidden_size=width)


def check_with_reference(model, assistant, target, near_tie=NEAR_TIE, steps=12):
    """Check drafts against NumPy's, up to past the window, and return the share compared."""
    reference, compared = Reference(assistant, target), 0
    with model.generator(speculate=False) as generator:
        generator.append(random_tokens(10))
        for token in random_tokens(steps, seed=1):
            generator.logits()
            sequence_of(generator).append(token)
            compared += reference.check(model, sequence_of(generator), near_tie)
    return compared / (4 * steps)


def first_draft_errors(model, assistant, target, steps):
    """Measure one-token drafts against NumPy's, in 16-bit floats, where near ties are common.

    Returns the pooled relative error of the hidden state after one draft step, and the share of
    those steps whose token is the reference's.
    """
    reference, errors, agreed = Reference(assistant, target), [], 0
    with model.generator(speculate=False) as generator:
        sequence = sequence_of(generator)
        generator.append(random_tokens(10))
        for token in random_tokens(steps, seed=1):
            generator.logits()
            sequence.append(token)
            (draft,) = propose(model, sequence, 1)
            state = _state_after_one_step(model)
            hidden, position = as_float32(sequence.last_hidden), len(sequence.tokens) - 1
            caches = reference.caches(model, sequence)
            expected, wanted, _ = reference.step(token, hidden, position, caches)
            errors.append(np.linalg.norm(state - wanted) / np.linalg.norm(wanted))
            agreed += draft == expected
    return float(np.sqrt(np.mean(np.square(errors)))), agreed / steps


class Reference:
    """An assistant in NumPy, straight from its checkpoint and its target's."""

    def __init__(self, assistant, target):
        self.root = json.loads((assistant / "config.json").read_text("utf-8"))
        self.config = self.root["text_config"]
        stored = safetensors.numpy.load_file(assistant / "model.safetensors")
        self.weights = {name.removeprefix("model."): values for name, values in stored.items()}
        with safetensors.safe_open(target / "model.safetensors", "np") as file:
            names = file.keys()
            self.table = file.get_tensor(
                next(n for n in names if n.endswith("embed_tokens.weight"))
            )
        text = json.loads((target / "config.json").read_text("utf-8"))
        text = text.get("text_config", text)
        owners = text["layer_types"][: len(text["layer_types"]) - text["num_kv_shared_layers"]]
        self.donors = {kind: index for index, kind in enumerate(owners)}

    def check(self, model, sequence, near_tie=NEAR_TIE):
        """Compare the model's drafts with these. Returns how many were not after a near tie."""
        drafts, position = propose(model, sequence), len(sequence.tokens) - 1
        caches = self.caches(model, sequence)
        token, hidden = sequence.tokens[-1], as_float32(sequence.last_hidden)
        assert len(drafts) == 4
        for count, draft in enumerate(drafts):
            token, hidden, margin = self.step(token, hidden, position, caches)
            if margin < near_tie:
                return count
            assert draft == token, (position, count, margin)
        return len(drafts)

    def caches(self, model, sequence):
        """Return the keys and values that each type of layer reads from the model's cache."""
        position = len(sequence.tokens) - 1
        with runtime_of(model).engine.locked():
            exported = {name: (start, rows) for name, start, rows in sequence.cache.export()}
        caches = {}
        for kind, index in self.donors.items():
            window = self.config["sliding_window"] if kind == "sliding_attention" else position
            first = max(position - window, 0)
            pair = (exported[f"past_key_values.{index}.{part}"] for part in ("key", "value"))
            caches[kind] = [as_float32(rows[:, first - at : position - at]) for at, rows in pair]
        return caches

    def step(self, token, hidden, position, caches):
        """Return the next draft token, the new hidden state, and the token's margin over a tie."""
        weights, embedding = self.weights, self.table[token] * len(hidden) ** 0.5
        x = weights["pre_projection.weight"] @ np.concatenate([embedding, hidden])
        for index, kind in enumerate(self.config["layer_types"]):
            prefix = f"layers.{index}."
            own = {n.removeprefix(prefix).removesuffix(".weight"): w for n, w in weights.items()}
            mixed = self._attend(
                own, _norm(x, own["input_layernorm"]), kind, position, caches[kind]
            )
            x = x + _norm(own["self_attn.o_proj"] @ mixed, own["post_attention_layernorm"])
            normed = _norm(x, own["pre_feedforward_layernorm"])
            gate = own["mlp.gate_proj"] @ normed
            gate *= (1 + np.tanh((2 / np.pi) ** 0.5 * (gate + 0.044715 * gate**3))) / 2
            fed = own["mlp.down_proj"] @ (gate * (own["mlp.up_proj"] @ normed))
            x = (x + _norm(fed, own["post_feedforward_layernorm"])) * own["layer_scalar"]
        x = _norm(x, weights["norm.weight"])
        logits, margin = (
            weights.get("lm_head.weight", weights.get("embed_tokens.weight")) @ x,
            np.inf,
        )
        if self.root["use_ordered_embeddings"]:
            closeness = weights["masked_embedding.centroids.weight"] @ x
            order, chosen = np.argsort(-closeness), self.root["centroid_intermediate_top_k"]
            groups = weights["masked_embedding.token_ordering"].reshape(len(order), -1)
            logits[groups[order[chosen:]]] = -np.inf
            margin = closeness[order[chosen - 1]] - closeness[order[chosen]]
        margin = min(margin, *np.diff(np.sort(logits)[-2:]))
        return int(logits.argmax()), weights["post_projection.weight"] @ x, margin

    def _attend(self, own, x, kind, position, cache):
        (keys, values), rope = cache, self.config["rope_parameters"][kind]
        size = keys.shape[-1]
        queries = _norm((own["self_attn.q_proj"] @ x).reshape(-1, size), own["self_attn.q_norm"])
        angles = position * rope["rope_theta"] ** (-np.arange(0, size, 2) / size)
        angles[int(rope.get("partial_rotary_factor", 1) * len(angles)) :] = 0
        turned = (queries[:, : size // 2] + 1j * queries[:, size // 2 :]) * np.exp(1j * angles)
        queries = np.hstack([turned.real, turned.imag]).reshape(len(keys), -1, size)
        scores = queries @ keys.transpose(0, 2, 1)
        shares = np.exp(scores - scores.max(axis=-1, keepdims=True))
        return (shares / shares.sum(axis=-1, keepdims=True) @ values).ravel()


def _norm(x, weight):
    return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + 1e-6) * weight
