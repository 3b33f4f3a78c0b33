"""Merges a LoRA adapter into each weight matrix of a checkpoint, as the matrix is read.

PEFT saves these tensors for a module:

    lora_A.weight, lora_B.weight        [rank, in_features], [out_features, rank]. B @ A is added.
    lora_embedding_A, lora_embedding_B  For an embedding table, (B @ A).T is added.
    lora_magnitude_vector               DoRA's L2 norm for each row of the updated weight.
    weight, base_layer.weight           A full replacement for the base model's weight.

In a mixture of experts, one A tensor and one B tensor cover all the experts of a layer.
A's shape is read as [experts, rank, in_features], and B's as [out_features, rank, experts].
"""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from genloop_models.checkpoint.lora import ends_with_any, read_lora_settings
from genloop_models.checkpoint.safetensors import LM_HEAD, TOKEN_TABLE, Checkpoint, Floats
from genloop_models.errors import ModelError, warn
from genloop_models.families.architecture import Architecture
from genloop_models.package.adapter import CONFIG, WEIGHTS, Adapter

_LINEAR_FACTORS = "lora_A.weight", "lora_B.weight"
_EMBEDDING_FACTORS = "lora_embedding_A", "lora_embedding_B"
_MAGNITUDE = "lora_magnitude_vector"
_EXPERT_MATRICES = ("gate_up_proj", "down_proj")
_WRAPPER = ".base_layer"  # PEFT's name for the module that it wrapped.
# PEFT's name for the module that a `modules_to_save` copy replaces.
_ORIGINAL = ".original_module."
# Gemma 4's encoders keep each matrix in a child module of this name. Unsloth's adapters target the
# parent, and change the child.
_INNER = ".linear"
_ENCODERS = (
    "vision_tower",
    "vision_embedder",
    "embed_vision",
    "multi_modal_projector",
    "audio_tower",
    "embed_audio",
)
_MAX_NAME_LENGTH = 200
_LORA_TENSOR = re.compile(
    rf"(.+)\.({'|'.join(map(re.escape, (*_LINEAR_FACTORS, *_EMBEDDING_FACTORS, _MAGNITUDE)))})"
)


@dataclass(frozen=True)
class _LoraUpdate:
    """The LoRA update to one weight matrix: the names of the adapter's tensors, and a scaling."""

    a: str
    b: str
    magnitude: str | None
    is_embedding: bool
    num_experts: int  # 1 for a plain matrix.
    scaling: float


class MergedCheckpoint(Checkpoint):
    """A checkpoint that merges a LoRA adapter into the base model's weights as they are read.

    The constructor raises ModelError if the adapter does not fit the base model.
    """

    def __init__(self, base: Checkpoint, adapter: Adapter, architecture: Architecture) -> None:
        self.folder, self.entries = base.folder, dict(base.entries)
        self._base, self._adapter = base, adapter
        self._settings = read_lora_settings(adapter.folder)
        self._adapter_weights = Checkpoint(adapter.folder, [WEIGHTS])
        self._cached_factor = lru_cache(maxsize=8)(self._read_factor)
        self._updates: dict[str, _LoraUpdate] = {}
        self._replacements: dict[str, str] = {}  # The adapter's name for each replaced tensor.
        self._has_tied_head = architecture.tied_head and TOKEN_TABLE in self.entries
        if self._has_tied_head:
            # Untie the LM head from the embedding table, as PEFT changes only the module that the
            # adapter targets. They are tied again below if it changes neither.
            self.entries[LM_HEAD] = self.entries[TOKEN_TABLE]
        # As in PEFT, the adapter's tensors for modules that never run are ignored.
        self._match_tensors(self._unused_module_prefixes(architecture))
        self.adapted_names = {*self._updates, *self._replacements}
        if self._has_tied_head and not self.adapted_names & {LM_HEAD, TOKEN_TABLE}:
            del self.entries[LM_HEAD]
        self.int4_names = base.int4_names - self.adapted_names

    def check(self, expected_shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Raise ModelError unless every tensor in `expected_shapes` is present with that shape.

        Also warn if the adapter changes a tensor that the converted model does not use.
        """
        super().check(expected_shapes)
        used = {*expected_shapes, LM_HEAD} if self._has_tied_head else set(expected_shapes)
        if unused := sorted(self.adapted_names.difference(used)):
            warn(
                f"The adapter {self._adapter.name} changes {len(unused)} tensors that the "
                f"converted model does not use, first {unused[0]}. Those changes have no effect."
            )

    def rows(self, name: str, start: int, stop: int) -> Floats:
        if name in self._replacements:
            rows = self._adapter_weights.rows(self._replacements[name], start, stop)
        else:
            is_table = self._has_tied_head and name == LM_HEAD
            rows = self._base.rows(TOKEN_TABLE if is_table else name, start, stop)
        if update := self._updates.get(name):
            rows += np.float32(update.scaling) * self._update_rows(update, start, stop)
            if update.magnitude:
                lengths = np.linalg.norm(rows, axis=1)
                rows *= (self._cached_factor(update.magnitude)[0, start:stop] / lengths)[:, None]
        return rows

    def scales(self, name: str, start: int, stop: int) -> Floats:
        return self._base.scales(name, start, stop)

    def _update_rows(self, update: _LoraUpdate, start: int, stop: int) -> Floats:
        """Return rows `start` to `stop` of the LoRA update, B @ A.

        For a mixture of experts, the experts' updates are stacked vertically, in order.
        """
        a, b = self._cached_factor(update.a), self._cached_factor(update.b)
        if update.is_embedding:
            return a[:, start:stop].T @ b.T
        outputs, experts = len(b), update.num_experts
        a, b = a.reshape(experts, -1, a.shape[1]), b.reshape(outputs, -1, experts)
        pieces = []
        for expert in range(start // outputs, math.ceil(stop / outputs)):
            first = expert * outputs
            own = np.ascontiguousarray(b[max(start - first, 0) : stop - first, :, expert])
            pieces.append(own @ a[expert])
        return np.concatenate(pieces)

    def _read_factor(self, name: str) -> Floats:
        num_rows = math.prod(self._adapter_weights.entries[name].shape[:-1])
        values = self._adapter_weights.rows(name, 0, num_rows)
        if not np.isfinite(values).all():
            raise self._error(name, "holds NaN or infinity. Its training may have diverged.")
        return values

    def _unused_module_prefixes(self, architecture: Architecture) -> tuple[str, ...]:
        """Return the name prefixes of the modules that the model never runs.

        These are the K and V projections of layers that share another layer's KV cache, and any
        vision or audio encoder that the base checkpoint lacks.
        """
        shared = [i for i, layer in enumerate(architecture.layers) if layer.donor is not None]
        stored = {name.partition(".")[0] for name in self.entries}
        return (
            *(f"layers.{index}.self_attn.{part}_" for index in shared for part in "kv"),
            *(f"{part}." for part in _ENCODERS if part not in stored),
        )

    def _match_tensors(self, skipped_prefixes: tuple[str, ...]) -> None:
        entries = {
            name: entry
            for name, entry in self._adapter_weights.entries.items()
            if not name.startswith(skipped_prefixes) and _ORIGINAL not in name
        }
        if not entries:
            raise ModelError(
                f"The adapter {self._adapter.name} has no tensors for any part of {self.folder}. "
                "Check that it was trained on this model, or save it again."
            )
        self._adapter_weights.require({name: entry.shape for name, entry in entries.items()})
        modules: dict[str, set[str]] = defaultdict(set)
        for name, entry in entries.items():
            if len(entry.name) <= _MAX_NAME_LENGTH and (match := _LORA_TENSOR.fullmatch(name)):
                modules[match[1]].add(match[2])
            else:
                self._add_replacement(name)
        for module, parts in modules.items():
            self._add_update(module, parts)
        for module in self._settings.modules_to_save:
            names = [name for name in self.entries if f".{module}." in f".{name}"]
            if names and self._replacements.keys().isdisjoint(names):
                raise ModelError(
                    f"The adapter {self._adapter.name} lists {module} in modules_to_save, but "
                    f"{WEIGHTS} lacks it. Save it again."
                )

    def _add_replacement(self, adapter_tensor: str) -> None:
        name = adapter_tensor.replace(_WRAPPER, "")
        if name not in self.entries:
            raise self._unmatched_error(adapter_tensor)
        self._require_shape(
            adapter_tensor, self.entries[name].shape, "A resized table is not implemented."
        )
        self._replacements[name] = adapter_tensor
        # A table that LoRA wraps is still tied to the head. One in `modules_to_save` is a copy.
        if self._has_tied_head and _WRAPPER in adapter_tensor and name in (LM_HEAD, TOKEN_TABLE):
            for tied in (LM_HEAD, TOKEN_TABLE):
                self._replacements.setdefault(tied, adapter_tensor)

    def _add_update(self, module: str, suffixes: set[str]) -> None:
        settings, is_table = self._settings, bool(suffixes & set(_EMBEDDING_FACTORS))
        some = f"{module}.{min(suffixes)}"
        if is_table and settings.is_dora:
            raise self._error(some, "is of a table, for which use_dora is not implemented.")
        wanted = [
            *(_EMBEDDING_FACTORS if is_table else _LINEAR_FACTORS),
            *([_MAGNITUDE] if settings.is_dora else []),
        ]
        if missing := [part for part in wanted if part not in suffixes]:
            cause = "use_dora" if missing[0] == _MAGNITUDE else "it"
            raise self._error(some, f"comes without {missing[0]}, which {cause} needs.")
        if extra := sorted(suffixes.difference(wanted)):
            raise self._error(f"{module}.{extra[0]}", "has no use, as use_dora is off.")
        a, b = (f"{module}.{part}" for part in wanted[:2])
        name = self._base_weight_name(module.replace(_WRAPPER, ""), a, b)

        # The settings name modules as the adapter's file does.
        peft_name = self._adapter_weights.entries[a].name.removeprefix("base_model.model.")
        peft_name = peft_name.rpartition(".lora_")[0].replace(_WRAPPER, "")
        if ends_with_any(parent := peft_name.removesuffix(_INNER), settings.target_modules):
            peft_name = parent
        parameter = f"{peft_name}.{name.rpartition('.')[2]}"
        *experts, outputs, inputs = self.entries[name].shape
        if experts or ends_with_any(parameter, settings.target_parameters):
            peft_name = parameter
        # With `ensure_weight_tying`, PEFT adapts both tied tensors even if it targets only one.
        elif (setting := settings.excluding_setting(peft_name)) and not self._is_tied_weight(name):
            raise self._error(a, f"is of a module that {setting} leaves out.")

        if is_table:
            outputs, inputs = inputs, outputs
        rank = settings.rank_of(peft_name) * math.prod(experts)
        advice = f"Check that it was trained on this model, and r and rank_pattern in {CONFIG}."
        self._require_shape(a, (rank, inputs), advice)
        self._require_shape(b, (outputs, rank), advice)
        magnitude = f"{module}.{_MAGNITUDE}" if settings.is_dora else None
        if magnitude:
            self._require_shape(magnitude, (math.prod(experts) * outputs,), advice)
        self._updates[name] = _LoraUpdate(
            a, b, magnitude, is_table, math.prod(experts), settings.scaling_of(peft_name)
        )

    def _is_tied_weight(self, name: str) -> bool:
        """Return whether `name` is the embedding table or LM head of a model that ties the two."""
        return self._has_tied_head and name in (LM_HEAD, TOKEN_TABLE)

    def _base_weight_name(self, module: str, a_name: str, b_name: str) -> str:
        """Return the name of the base model's matrix that a LoRA pair, A and B, updates.

        This is normally `{module}.weight`. But a mixture-of-experts module has two matrices,
        `gate_up_proj` and `down_proj`. The one whose shape matches A and B is chosen.
        """
        factors = self._adapter_weights.entries
        sizes = *factors[b_name].shape[:1], *factors[a_name].shape[1:]
        if f"{module}.weight" not in self.entries:
            module = module.removesuffix(_INNER)
        for matrix in ("weight", *_EXPERT_MATRICES):
            entry = self.entries.get(name := f"{module}.{matrix}")
            fits = entry and (
                len(entry.shape) == 2 if matrix == "weight" else entry.shape[1:] == sizes
            )
            if fits and name not in self._updates:
                return name
        raise self._unmatched_error(a_name)

    def _require_shape(self, adapter_tensor: str, shape: tuple[int, ...], advice: str) -> None:
        if (found := self._adapter_weights.entries[adapter_tensor].shape) != shape:
            raise self._error(
                adapter_tensor, f"has shape {list(found)}, not {list(shape)}. {advice}"
            )

    def _unmatched_error(self, adapter_tensor: str) -> ModelError:
        return self._error(
            adapter_tensor,
            f"has no place in {self.folder}. Check that it was trained on this model.",
        )

    def _error(self, adapter_tensor: str, fault: str) -> ModelError:
        tensor = self._adapter_weights.entries[adapter_tensor].name
        return ModelError(
            f"In the adapter {self._adapter.name}, {tensor!r:.{_MAX_NAME_LENGTH}} {fault}"
        )
