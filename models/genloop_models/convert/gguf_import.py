"""Converts a GGUF model, keeping its quantised weights wherever the provider can run them."""

import math
import re
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

from genloop_models import families
from genloop_models.capabilities import Capabilities, Precision
from genloop_models.checkpoint.gguf.decoder import Weights
from genloop_models.checkpoint.gguf.model import (
    ENCODER_TENSOR,
    GgufCheckpoint,
    GgufModel,
    holds_encoders,
    read_model,
)
from genloop_models.checkpoint.safetensors import (
    FLOATS,
    Q4_0,
    Q8_0,
    ROUNDED,
    Checkpoint,
    Form,
)
from genloop_models.convert.default import default_precision
from genloop_models.convert.package import start_assistant, start_package
from genloop_models.convert.recipe import Recipe
from genloop_models.convert.weights import WeightFile
from genloop_models.errors import ModelError, format_bytes, warn
from genloop_models.families.assistant import describe_assistant
from genloop_models.package.assistant import is_assistant

_REMEDY = "Use a Q4_0 file such as Google's, or give precision int4 to round this one again."
_EXPERTS = re.compile(r"layers\.\d+\.experts\.")
# The weights may take this fraction of a device's memory. Beyond it, no useful cache would fit.
_SHARE_FOR_WEIGHTS = 0.9


def start_import(
    path: Path,
    output: Path,
    precision: Precision | None,
    target: Capabilities,
    memory: int | None,
    note_key: str,
) -> tuple[WeightFile, Checkpoint]:
    """Write every file of a GGUF model's package except the weight file.

    Return the weight file's layout, and the checkpoint to fill it from.

    With no `precision`, the GGUF file's own quantisation is kept where possible, and config.json
    notes the exceptions under `note_key`. `memory` is the device's total, in bytes.
    """

    def start(model: GgufModel) -> tuple[WeightFile, Checkpoint]:
        drafts = is_assistant(model.config)
        try:
            (describe_assistant if drafts else families.describe)(model.config)
        except ModelError as cause:
            raise ModelError(
                f"{model.header.path} cannot be run. Its metadata was read as a config.json. "
                f"{cause}"
            ) from None
        recipe, forms, notes = _choose(model, precision, target, memory)
        config = model.config | ({note_key: " ".join(notes)} if notes else {})
        with tempfile.TemporaryDirectory(dir=output) as scratch:
            replace(model, config=config).write_settings(settings := Path(scratch))
            write = start_assistant if drafts else start_package
            return write(settings, GgufCheckpoint(model, forms), output, recipe)

    try:
        return start(read_model(path))
    except ModelError as cause:
        # The user can move an unreadable mmproj file away, but ollama's encoders are inside the
        # model's own file.
        if not holds_encoders(path):
            raise
        started = start(read_model(path, with_encoders=False))
        warn(f"The encoders are left out, so the model will read only text. {cause}")
        return started


def _choose(
    model: GgufModel, precision: Precision | None, target: Capabilities, memory: int | None
) -> tuple[Recipe, dict[str, Form], list[str]]:
    """Decide how to convert a GGUF model.

    Return the conversion settings (`Recipe`), each matrix's storage format, and notes for the user.
    The dict of formats is empty if the model is to be converted like a float checkpoint, since the
    settings then decide every format.
    """
    matrices = {name: weight for name, weight in model.weights.items() if len(weight.shape) > 1}
    if not precision and all(weight.form == FLOATS for weight in matrices.values()):
        exact: Precision = "fp32" if target.activations == "float32" else "fp16"
        chosen = default_precision(model.config, replace(target, default_precision=exact), memory)
        return Recipe.choose(chosen.precision, target), {}, [chosen.reason] * bool(chosen.reason)

    forms = {name: _form(name, matrices, target) for name in matrices}
    experts = [name for name in matrices if _EXPERTS.match(name)]
    recipe = Recipe.choose("int4", target)
    kernel = recipe.for_model(families.describe(model.config)).experts if experts else None
    if kernel == "geglu":
        forms |= _for_fused_experts({name: forms[name] for name in experts})
    unrouted = [name for name in experts if kernel == "swiglu_int4" and forms[name] != Q4_0]
    rounded = [name for name, form in forms.items() if form.is_rounded]
    # To ask for the precision that the file has already is to ask for no change.
    if precision and (precision != _own_precision(matrices) or unrouted or rounded):
        return Recipe.choose(precision, target), {}, []

    notes = []
    if unrouted:
        layers, count = ({name.rpartition(".")[0] for name in own} for own in (unrouted, experts))
        recipe = Recipe.choose("int8", target) if layers == count else recipe
        notes.append(
            f"{target.name} routes only Q4_0 experts, and this file has "
            f"{_kinds(matrices, unrouted)}. So in {len(layers)} of {len(count)} layers every "
            f"expert runs for every token, which is exact but several times slower. {_REMEDY}"
        )
    if rounded:
        needed = sum(_nbytes(matrices[name].shape, form, target) for name, form in forms.items())
        cause = f"{target.name} has no quick form for {len(rounded)} of this file's tensors"
        cause += f" ({_kinds(matrices, rounded)})"
        if memory and needed > memory * _SHARE_FOR_WEIGHTS:
            raise ModelError(
                f"{cause}. With those in 8 bits, {model.header.path.name} would take "
                f"{format_bytes(needed)} of the device's {format_bytes(memory)}. {_REMEDY}"
            )
        notes.append(
            f"{cause}, so they are converted to 8 bits. The weights take {format_bytes(needed)}."
        )
    # Nothing may be folded into the matrices' columns, as for a checkpoint with a 4-bit grid.
    return replace(recipe, on_grid=frozenset(forms), is_mostly_on_grid=True), forms, notes


def _own_precision(matrices: Weights) -> str | None:
    """Return the precision that matches most of a GGUF file's decoder weights.

    Q4_0 matches "int4", and Q8_0 matches "int8". Return None for any other format.
    """
    sizes = Counter[Form | None]()
    for name, weight in matrices.items():
        sizes[weight.form] += math.prod(weight.shape) * name.startswith("layers.")
    usual = max(sizes, key=sizes.__getitem__, default=None)
    return {Q4_0: "int4", Q8_0: "int8"}.get(usual or FLOATS)


def _form(name: str, matrices: Weights, target: Capabilities) -> Form:
    """Return the storage format for a GGUF matrix.

    The matrix keeps the file's format if the provider can run it well, and is otherwise requantised
    to 8 bits.
    """
    form = matrices[name].form
    if form is None or (form.has_offsets and ENCODER_TENSOR.match(name)):
        return ROUNDED
    # Such a provider gets small blocks of 4 bits wrong, and is slow on those of 8 in a prefill.
    if any(rule.condition == "a block of under 32 weights of 4 bits" for rule in target.rules):
        is_hindered = form.bits == 4 or name.startswith("layers.")
        return ROUNDED if form.block == 16 and is_hindered else form
    return form


def _for_fused_experts(forms: dict[str, Form]) -> dict[str, Form]:
    """Find the expert matrices that onnxruntime's MoE and QMoE operators cannot take as stored.

    Return an 8-bit replacement format for each such matrix. The operators need a layer's
    gate-and-up matrix and down matrix to match: either both are floats, or both have the same bit
    width and no offsets.
    """
    changed = {}
    for name, form in forms.items():
        layer = name.rpartition(".")[0]
        both = {forms.get(f"{layer}.{matrix}") for matrix in ("gate_up_proj", "down_proj")}
        if form != Q8_0 and both not in ({Q4_0}, {FLOATS}):
            changed[name] = ROUNDED
    return changed


def _kinds(matrices: Weights, names: list[str]) -> str:
    return ", ".join(sorted({matrices[name].tensor.kind.name for name in names}))


def _nbytes(shape: tuple[int, ...], form: Form, target: Capabilities) -> float:
    float_bytes = 4 if target.activations == "float32" else 2
    if not form.bits:
        return math.prod(shape) * float_bytes
    return math.prod(shape) * (form.bits / 8 + (1 + form.has_offsets) * float_bytes / form.block)
