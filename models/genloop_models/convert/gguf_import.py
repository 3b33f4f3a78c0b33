"""Converting a model in GGUF, with its own weights wherever the provider can run them."""

import math
import re
import tempfile
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from genloop_models import families
from genloop_models.capabilities import Capabilities, Precision
from genloop_models.checkpoint.form import FLOATS, ROUNDED, Form
from genloop_models.checkpoint.gguf.decoder import Weights
from genloop_models.checkpoint.gguf.model import GgufModel, read_model
from genloop_models.convert.assistant import start_assistant
from genloop_models.convert.checkpoint import Checkpoint, Entry, Floats
from genloop_models.convert.default import default_precision
from genloop_models.convert.job import NOTE, check_supported
from genloop_models.convert.package import start_package
from genloop_models.convert.recipe import Recipe
from genloop_models.convert.weights import WeightFile
from genloop_models.errors import ModelError, format_bytes
from genloop_models.package.assistant import is_assistant

_Q4_0, _Q8_0 = Form(4, 32), Form(8, 32)
_EXPERTS = re.compile(r"(layers\.\d+\.experts)\.")
_ENCODER = re.compile(r"(vision|audio)_|embed_(vision|audio)\.")
_SHARE_FOR_WEIGHTS = 0.9  # Of a device's memory. Beyond it, no useful cache would fit.


class GgufCheckpoint(Checkpoint):
    def __init__(self, model: GgufModel, forms: Mapping[str, Form]) -> None:
        self.folder, self.forms, self._weights = model.header.path, forms, model.weights
        self.entries = {
            name: Entry(own.tensor.name, own.tensor.path, "F32", own.shape, own.tensor.offset)
            for name, own in model.weights.items()
        }

    def rows(self, name: str, start: int, stop: int) -> Floats:
        return self._weights[name].floats(start, stop)

    def plane(self, name: str, index: int, start: int, stop: int) -> NDArray[Any]:
        return self._weights[name].plane(index, start, stop)

    def require(self, needed: Mapping[str, tuple[int, ...]]) -> None:
        for name, shape in needed.items():
            if name not in self._weights:
                raise ModelError(
                    f"{self.folder} lacks a tensor that its metadata calls for, which a checkpoint "
                    f"names {name}. The file is damaged, or of an unknown variant."
                )
            if self._weights[name].shape != shape:
                raise self._weights[name].misshapen(str(list(shape)))

    def check(self, needed: Mapping[str, tuple[int, ...]]) -> None:
        """A tensor that is left over means that llama.cpp would compute something else."""
        self.require(needed)
        if unused := [name for name in self.unused(needed) if not _ENCODER.match(name)]:
            raise ModelError(
                f"{self.folder} has the tensor {self.entries[unused[0]].name!r:.80}, for which "
                "genloop has no place in this architecture. Try the safetensors checkpoint."
            )


def start_import(
    path: Path,
    output: Path,
    precision: Precision | None,
    target: Capabilities,
    memory: int | None,
) -> tuple[WeightFile, Checkpoint]:
    """As `start_package`. With no precision, the file's own weights are kept.

    `memory` is the device's, in bytes.
    """
    model = read_model(path)
    try:
        check_supported(model.config)
    except ModelError as cause:
        raise ModelError(
            f"{model.header.path} cannot be run. Its metadata was read as a config.json. {cause}"
        ) from None
    recipe, forms, notes = _choose(model, precision, target, memory)
    config = model.config | ({NOTE: " ".join(notes)} if notes else {})
    checkpoint = GgufCheckpoint(model, forms)
    with tempfile.TemporaryDirectory(dir=output) as scratch:
        replace(model, config=config).write_settings(settings := Path(scratch))
        if is_assistant(config):
            return start_assistant(settings, checkpoint, output, recipe)
        return start_package(settings, checkpoint, output, recipe)


def _choose(
    model: GgufModel, precision: Precision | None, target: Capabilities, memory: int | None
) -> tuple[Recipe, dict[str, Form], list[str]]:
    """The recipe, the form of each matrix that the recipe does not decide, and what to announce."""
    matrices = {name: weight for name, weight in model.weights.items() if len(weight.shape) > 1}
    sizes = Counter[Form | None]()
    for name, weight in matrices.items():
        sizes[weight.form] += math.prod(weight.shape) * name.startswith("layers.")
    usual = max(sizes, key=sizes.__getitem__)
    # To ask for the precision that the file has already is to ask for no change.
    if precision and precision != {_Q4_0: "int4", _Q8_0: "int8"}.get(usual or FLOATS):
        return Recipe.choose(precision, target), {}, []
    if all(weight.form == FLOATS for weight in matrices.values()):
        exact: Precision = "fp32" if target.activations == "float32" else "fp16"
        chosen = default_precision(model.config, replace(target, default_precision=exact), memory)
        return Recipe.choose(chosen.precision, target), {}, [chosen.reason] * bool(chosen.reason)

    forms, notes = {name: _form(name, matrices, target) for name in matrices}, []
    experts = [name for name in matrices if _EXPERTS.match(name)]
    recipe = Recipe.choose("int4", target)
    kernel = recipe.for_model(families.describe(model.config)).experts if experts else None
    if kernel == "geglu":
        forms |= _for_fused_experts({name: forms[name] for name in experts})
    elif kernel == "swiglu_int4" and any(forms[name] != _Q4_0 for name in experts):
        recipe = Recipe.choose("int8", target)
        notes.append(
            f"{target.name} routes only Q4_0 experts, and these are {_kinds(matrices, experts)}. "
            "So every expert runs for every token, which is exact but several times slower. Use "
            "the model's Q4_0 file, or give precision int4 to round this one again."
        )
    if rounded := [name for name, form in forms.items() if form.is_rounded]:
        needed = sum(_nbytes(matrices[name].shape, form, target) for name, form in forms.items())
        cause = f"{target.name} cannot run {len(rounded)} of this file's tensors as they are"
        cause += f" ({_kinds(matrices, rounded)})"
        if memory and needed > memory * _SHARE_FOR_WEIGHTS:
            raise ModelError(
                f"{cause}. With those in 8 bits, {model.header.path.name} would take "
                f"{format_bytes(needed)} of the device's {format_bytes(memory)}. Use the model's "
                "Q4_0 file, or give precision int4 to round this one again."
            )
        notes.append(
            f"{cause}, so they are converted to 8 bits, and the weights take "
            f"{format_bytes(needed)}. A Q4_0 or Q8_0 file keeps its layers' weights."
        )
    # Nothing may be folded into the matrices' columns, as for a checkpoint with a 4-bit grid.
    return replace(recipe, on_grid=frozenset(forms), is_mostly_on_grid=True), forms, notes


def _form(name: str, matrices: Weights, target: Capabilities) -> Form:
    form = matrices[name].form
    if form is None or (form.has_offsets and _ENCODER.match(name)):
        return ROUNDED
    # Such a provider gets small blocks of 4 bits wrong, and is slow on those of 8 in a prefill.
    if any(rule.condition == "a block of under 32 weights of 4 bits" for rule in target.rules):
        is_hindered = form.bits == 4 or name.startswith("layers.")
        return ROUNDED if form.block == 16 and is_hindered else form
    return form


def _for_fused_experts(forms: dict[str, Form]) -> dict[str, Form]:
    """A node's two matrices must be both floats, or have the same bits and no offsets."""
    changed = {}
    for name, form in forms.items():
        layer = name.rpartition(".")[0]
        both = {forms.get(f"{layer}.{matrix}") for matrix in ("gate_up_proj", "down_proj")}
        if form != _Q8_0 and both not in ({_Q4_0}, {FLOATS}):
            changed[name] = ROUNDED
    return changed


def _kinds(matrices: Weights, names: list[str]) -> str:
    return ", ".join(sorted({matrices[name].tensor.kind.name for name in names}))


def _nbytes(shape: tuple[int, ...], form: Form, target: Capabilities) -> float:
    float_bytes = 4 if target.activations == "float32" else 2
    if not form.bits:
        return math.prod(shape) * float_bytes
    return math.prod(shape) * (form.bits / 8 + (1 + form.has_offsets) * float_bytes / form.block)
