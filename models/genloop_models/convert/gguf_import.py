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
    has_inline_encoders,
    read_gguf_model,
)
from genloop_models.checkpoint.safetensors import (
    FLOAT_FORM,
    Q4_0,
    Q8_0,
    REQUANTISED,
    Checkpoint,
    StorageForm,
)
from genloop_models.convert.default import default_precision
from genloop_models.convert.package import write_assistant_skeleton, write_package_skeleton
from genloop_models.convert.recipe import Recipe
from genloop_models.convert.weights import WeightFile
from genloop_models.errors import ModelError, format_bytes, warn
from genloop_models.families.assistant import read_assistant
from genloop_models.package.assistant import is_assistant

_REMEDY = "Use a Q4_0 file such as Google's, or give precision int4 to round this one again."
_EXPERTS = re.compile(r"layers\.\d+\.experts\.")
# The weights may take this fraction of a device's memory. Beyond it, no useful cache would fit.
_MAX_WEIGHT_MEMORY_FRACTION = 0.9


def write_gguf_skeleton(
    path: Path,
    output: Path,
    precision: Precision | None,
    capabilities: Capabilities,
    device_bytes: int | None,
    note_key: str,
) -> tuple[WeightFile, Checkpoint]:
    """Convert a GGUF model into the folder `output`, writing every file except the weight file.

    Return the weight file's layout, and a reader of the GGUF tensors that will fill it.

    With no `precision`, tensors keep their GGUF quantisation where possible. If some must be
    requantised, a note for the user is saved in config.json under `note_key`.
    """

    def start(model: GgufModel) -> tuple[WeightFile, Checkpoint]:
        is_drafter = is_assistant(model.config)
        try:
            (read_assistant if is_drafter else families.read_architecture)(model.config)
        except ModelError as cause:
            raise ModelError(
                f"{model.header.path} cannot be run. Its metadata was read as a config.json. "
                f"{cause}"
            ) from None
        recipe, forms, notes = _plan_conversion(model, precision, capabilities, device_bytes)
        config = model.config | ({note_key: " ".join(notes)} if notes else {})
        with tempfile.TemporaryDirectory(dir=output) as scratch:
            replace(model, config=config).write_settings(settings := Path(scratch))
            write = write_assistant_skeleton if is_drafter else write_package_skeleton
            return write(settings, GgufCheckpoint(model, forms), output, recipe)

    try:
        return start(read_gguf_model(path))
    except ModelError as cause:
        # The user can move an unreadable mmproj file away, but ollama's encoders are inside the
        # model's own file.
        if not has_inline_encoders(path):
            raise
        started = start(read_gguf_model(path, with_encoders=False))
        warn(f"The encoders are left out, so the model will read only text. {cause}")
        return started


def _plan_conversion(
    model: GgufModel,
    precision: Precision | None,
    capabilities: Capabilities,
    device_bytes: int | None,
) -> tuple[Recipe, dict[str, StorageForm], list[str]]:
    """Decide how to convert a GGUF model to ONNX.

    Return `(recipe, forms, notes)`: the conversion settings, each matrix's storage format by name,
    and messages for the user.

    `forms` is filled in only when the model keeps its GGUF quantisation. It is empty if the file
    holds only floats, or if all the weights are to be converted again to `precision`.
    """
    matrices = {name: weight for name, weight in model.weights.items() if len(weight.shape) > 1}
    if not precision and all(weight.form == FLOAT_FORM for weight in matrices.values()):
        exact: Precision = "fp32" if capabilities.activation_dtype == "float32" else "fp16"
        preferring_exact = replace(capabilities, default_precision=exact)
        chosen = default_precision(model.config, preferring_exact, device_bytes)
        notes = [chosen.reason] if chosen.reason else []
        return Recipe.choose(chosen.precision, capabilities), {}, notes

    forms = {name: _choose_form(name, matrices, capabilities) for name in matrices}
    experts = [name for name in matrices if _EXPERTS.match(name)]
    recipe = Recipe.choose("int4", capabilities)
    kernel = None
    if experts:
        kernel = recipe.for_model(families.read_architecture(model.config)).expert_kernel
    if kernel == "geglu":
        forms |= _fused_expert_overrides({name: forms[name] for name in experts})
    unrouted = [name for name in experts if kernel == "swiglu_int4" and forms[name] != Q4_0]
    rounded = [name for name, form in forms.items() if form.is_requantised]
    # Requesting the file's own precision, such as int4 for Q4_0, normally leaves it as stored.
    if precision and (precision != _stored_precision(matrices) or unrouted or rounded):
        return Recipe.choose(precision, capabilities), {}, []

    notes = []
    if unrouted:
        layers = {name.rpartition(".")[0] for name in unrouted}
        expert_layers = {name.rpartition(".")[0] for name in experts}
        recipe = Recipe.choose("int8", capabilities) if layers == expert_layers else recipe
        notes.append(
            f"{capabilities.name} routes only Q4_0 experts, and this file has "
            f"{_type_names(matrices, unrouted)}. So in {len(layers)} of {len(expert_layers)} "
            "layers every expert runs for every token, which is exact but several times slower. "
            f"{_REMEDY}"
        )
    if rounded:
        needed = sum(_nbytes(matrices[n].shape, form, capabilities) for n, form in forms.items())
        cause = f"{capabilities.name} has no quick form for {len(rounded)} of this file's tensors"
        cause += f" ({_type_names(matrices, rounded)})"
        if device_bytes and needed > device_bytes * _MAX_WEIGHT_MEMORY_FRACTION:
            raise ModelError(
                f"{cause}. With those in 8 bits, {model.header.path.name} would take "
                f"{format_bytes(needed)} of the device's {format_bytes(device_bytes)}. {_REMEDY}"
            )
        notes.append(
            f"{cause}, so they are converted to 8 bits. The weights take {format_bytes(needed)}."
        )
    # `on_grid` stops the converter from rescaling columns, which would alter the quantised values.
    return replace(recipe, on_grid=frozenset(forms), is_mostly_on_grid=True), forms, notes


def _stored_precision(matrices: Weights) -> str | None:
    """Return the genloop precision that matches the GGUF file's main quantisation type.

    The main type is the one that holds the most weights in the decoder layers. Q4_0 gives "int4",
    Q8_0 gives "int8", and a type with no equivalent gives None.
    """
    sizes = Counter[StorageForm | None]()
    for name, weight in matrices.items():
        sizes[weight.form] += math.prod(weight.shape) * name.startswith("layers.")
    usual = max(sizes, key=sizes.__getitem__, default=None)
    return {Q4_0: "int4", Q8_0: "int8"}.get(usual or FLOAT_FORM)


def _choose_form(name: str, matrices: Weights, capabilities: Capabilities) -> StorageForm:
    """Choose the bit width and block size in which the ONNX model stores the GGUF matrix `name`.

    A float matrix stays in floats. A quantised matrix keeps its exact values, unless its type is
    unsupported or too slow on the provider. In that case it is quantised again, to 8 bits.
    """
    form = matrices[name].form
    if form is None or (form.has_offsets and ENCODER_TENSOR.match(name)):
        return REQUANTISED
    # Some GGUF types have blocks of only 16 weights. A provider with the rule below miscomputes
    # such blocks in 4 bits, and prefills slowly with them in 8 bits.
    conditions = {rule.condition for rule in capabilities.operator_rules}
    if "a block of under 32 weights of 4 bits" in conditions:
        is_hindered = form.bits == 4 or name.startswith("layers.")
        return REQUANTISED if form.block_size == 16 and is_hindered else form
    return form


def _fused_expert_overrides(forms: dict[str, StorageForm]) -> dict[str, StorageForm]:
    """Find the expert matrices that must be requantised to 8 bits for onnxruntime's fused MoE.

    The MoE and QMoE operators need a layer's expert matrices to be all floats, all Q4_0 or all
    Q8_0. `forms` maps each expert matrix's name to its storage format. The result has only the
    entries that must change.
    """
    changed = {}
    for name, form in forms.items():
        layer = name.rpartition(".")[0]
        both = {forms.get(f"{layer}.{matrix}") for matrix in ("gate_up_proj", "down_proj")}
        if form != Q8_0 and both not in ({Q4_0}, {FLOAT_FORM}):
            changed[name] = REQUANTISED
    return changed


def _type_names(matrices: Weights, names: list[str]) -> str:
    return ", ".join(sorted({matrices[name].tensor.ggml_type.name for name in names}))


def _nbytes(shape: tuple[int, ...], form: StorageForm, capabilities: Capabilities) -> float:
    float_bytes = 4 if capabilities.activation_dtype == "float32" else 2
    if not form.bits:
        return math.prod(shape) * float_bytes
    overhead = (1 + form.has_offsets) * float_bytes / form.block_size
    return math.prod(shape) * (form.bits / 8 + overhead)
