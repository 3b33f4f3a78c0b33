"""Writes and reads a saved `Generator` or `Chat`, as one safetensors file.

A file holds the current tokens and their KV cache, and identifies the model that saved it. Tokens
removed by a rewind are never saved.

In format version 2, the metadata has these keys:
- `format` ("genloop.generator" or "genloop.chat"), `version` and `checksum`.
- `model`: a hash of the model's ONNX files, or "" if unknown.
- `converter` (optional): identifies the genloop code that converted the model to ONNX.
- `precision` (optional): the model's precision.
- `adapter` (optional): a hash of the LoRA adapter that was merged into the model.
- `state`: JSON, whose `sequence` object describes the saved cache:
  - `trusted`: the number of tokens whose cache can be restored. Later tokens are recomputed.
  - `encodings` (optional): each cache tensor's quantization and RoPE scaling.
  - `checkpoints`: an index of the `checkpoint/...` tensors, if the model has recurrent state.

The tensors are:
- `tokens`: the token ids.
- `features/N`: the encoder's output for each image or audio clip.
- `cache/NAME`: the KV cache, as [heads, tokens, head_size]. Recurrent state is [1, 1, size].
- `checkpoint/LENGTH/NAME`: the recurrent state after LENGTH tokens, for rewinding. There are at
  most two such lengths.
- `hidden`: each token's hidden state, if the model has a multi-token prediction head.
- Any others that `state` names, such as a chat's images.

Version 1 had no audio. Its `sequence` has `images` instead of `media`, and its `model` hash leaves
out the audio encoder.
"""

import json
import math
import os
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from genloop.decoder.floats import as_float32
from genloop.decoder.inputs import MediaSpan
from genloop.engine.direct import compute_pending
from genloop.engine.sequence import Sequence
from genloop.runtime.prompts import checked_token_ids
from genloop.runtime.runtime import Runtime
from genloop.sampling.options import RequestOptions
from genloop_kv import STORAGE_TYPES, SavedRows
from genloop_models.errors import ArgumentError, GenloopError, warn
from genloop_models.files import atomic_path

VERSION = 2

# Limits on the relative distance between saved and recomputed rows. Two conversions of a model
# differ by a few percent, or by more if only one is int4. Unrelated rows differ by 1.4.
_SAME_MODEL_DISTANCE, _RELATED_MODEL_DISTANCE = 0.1, 0.6

Tensors = dict[str, NDArray[Any]]


def serialize_options(options: RequestOptions) -> dict[str, Any]:
    """Convert a `Generator`'s options to JSON, for saving.

    The result leaves out:
    - logits processors and a draft model, which cannot be serialised;
    - images and audio, whose encoded features are saved as tensors instead;
    - `cache_salt`, which has no effect on a `Generator`.
    """
    left_out = ("logits_processors", "images", "audio", "cache_salt")
    stored = {name: value for name, value in vars(options).items() if name not in left_out}
    stored["speculate"] = options.speculate if isinstance(options.speculate, str | bool) else None
    return {"options": stored, "had_processors": bool(options.logits_processors)}


def restored_options(state: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return a saved `Generator`'s options, overridden by the non-None values in `overrides`."""
    if state["had_processors"] and overrides.get("logits_processors") is None:
        raise ArgumentError(
            "This generator was saved with logits_processors, which a file cannot hold. Pass them "
            "to restore again, or pass logits_processors=[] to go on without."
        )
    return {**state["options"], **{k: v for k, v in overrides.items() if v is not None}}


def write(
    path: str | os.PathLike[str],
    kind: str,
    runtime: Runtime,
    sequence: Sequence | None,
    state: Mapping[str, Any],
    extra_tensors: Tensors | None = None,
) -> None:
    """Save a `Chat` or a `Generator` to a file, atomically.

    `kind` is "chat" or "generator". `sequence` supplies the tokens and the KV cache. `state` is
    stored as JSON.
    """
    tensors, layout = dict(extra_tensors or {}), None
    if sequence is not None:
        with runtime.engine.locked("to save the cache", uses_weights=False):
            # The cache may hold further rows, of tokens that were rewound or only drafted.
            length = sequence.resume_point(len(sequence.tokens))
            exported = list(sequence.cache.export(length))
            layout = {
                "prompt_length": sequence.prompt_length,
                "length": length,
                "trusted": length,
                "encodings": _cache_encodings(runtime),
                "starts": {name: start for name, start, _ in exported},
                "media": [[span.kind, span.start, span.digest.hex()] for span in sequence.media],
            }
            if runtime.plan.has_state:
                layout["checkpoints"] = _export_checkpoints(sequence, length, tensors)
            if length and sequence.hidden.rows.size:
                tensors["hidden"] = sequence.hidden.copy_prefix(length).rows
            tensors["tokens"] = np.array(sequence.tokens, np.int64)
        tensors |= {f"cache/{name}": rows for name, _, rows in exported}
        tensors |= {f"features/{i}": span.features for i, span in enumerate(sequence.media)}
    text = json.dumps({**state, "sequence": layout})
    metadata = {"format": f"genloop.{kind}", "version": str(VERSION), "model": runtime.fingerprint}
    metadata |= {"converter": runtime.package.converter_id, "adapter": _adapter_digest(runtime)}
    metadata["precision"] = runtime.plan.precision
    metadata |= {"state": text, "checksum": _checksum(text, tensors)}
    try:
        with atomic_path(_as_path(path)) as scratch:
            safetensors.numpy.save_file(tensors, scratch, metadata)
    except (OSError, safetensors.SafetensorError) as cause:
        raise GenloopError(f"{path} could not be written, and is unchanged: {cause}") from None


@contextmanager
def read(
    path: str | os.PathLike[str], kind: str, runtime: Runtime
) -> Iterator[tuple[Sequence | None, dict[str, Any], Tensors]]:
    """Open a saved `Chat` or `Generator`, for use in a `with` block.

    `kind` is "chat" or "generator". A file saved by a different model is refused. The block gets
    `(sequence, state, tensors)`: the restored tokens and KV cache (None if the file has none), the
    file's JSON, and all the file's tensors.

    Any exception inside the block, except a `GenloopError`, is reported as a damaged file. Read
    `state` there, so that a missing key, for example, gives the user a clear error.
    """
    if not (file := _as_path(path)).is_file():
        raise ArgumentError(f"{path} is not a file.")
    try:
        with safetensors.safe_open(file, "numpy") as opened:
            metadata = opened.metadata() or {}
            _check_header(metadata, kind, file)
            is_version_1 = metadata["version"] == "1"
            fingerprint = runtime.fingerprint_without_audio if is_version_1 else runtime.fingerprint
            is_other_model = bool(fingerprint) and metadata["model"] not in ("", fingerprint)
            # A change to genloop's ONNX converter changes a converted model's hash. So for a file
            # from another converter, `_recompute_and_check` identifies the model instead.
            is_reconverted = runtime.package.converter_id not in ("", metadata.get("converter"))
            has_same_adapter = metadata.get("adapter", "") == _adapter_digest(runtime)
            if is_other_model and not (is_reconverted and has_same_adapter):
                raise _wrong_model_error(file, runtime, metadata.get("precision"))
            tensors = {name: opened.get_tensor(name) for name in opened.keys()}  # noqa: SIM118
        if _checksum(metadata["state"], tensors) != metadata["checksum"]:
            raise ValueError("its checksum does not match")
        state = json.loads(metadata["state"])
        layout = state["sequence"]
        if layout and not (metadata["model"] and fingerprint):
            warn(
                f"The model's files changed while it was loaded, so {path} may be from another "
                "model. Its cache is computed afresh."
            )
            layout["trusted"] = 0
        sequence = _restore_sequence(runtime, layout, tensors, file) if layout else None
        if sequence and is_other_model:
            _recompute_and_check(runtime, sequence, layout, tensors, file)
        elif sequence:
            _load_rows(runtime, sequence, layout, tensors)
        yield sequence, state, tensors
    except GenloopError:
        raise
    except Exception as cause:
        raise ArgumentError(
            f"{path} is truncated or damaged, or is no saved {kind}: {cause}. Save it again."
        ) from cause


def is_saved_file(path: Path) -> bool:
    """Return whether a file is a saved `Generator` or `Chat`, judging by its header."""
    try:
        with safetensors.safe_open(path, "numpy") as opened:
            return str((opened.metadata() or {}).get("format")).startswith("genloop.")
    except (OSError, safetensors.SafetensorError):
        return False


def _adapter_digest(runtime: Runtime) -> str:
    return runtime.package.adapter.digest if runtime.package.adapter else ""


def _as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or not Path(path).name:
        raise ArgumentError(f"path must name a file, not {path!r:.60}.")
    return Path(path).expanduser()


def _checksum(state: str, tensors: Tensors) -> str:
    checksum = zlib.crc32(state.encode())
    for name, values in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name}{values.dtype}{values.shape}".encode(), checksum)
        checksum = zlib.crc32(np.ascontiguousarray(values).ravel().data, checksum)
    return f"{checksum:08x}"


def _check_header(metadata: Mapping[str, str], kind: str, path: Path) -> None:
    found = metadata.get("format", "")
    if found != f"genloop.{kind}":
        uses = {
            "genloop.chat": "a chat: use restore_chat",
            "genloop.generator": "a generator: use restore",
        }
        raise ArgumentError(
            f"{path} is not a saved {kind}. It holds {uses.get(found, 'something else')}."
        )
    if int(metadata["version"]) > VERSION:
        raise ArgumentError(
            f"{path} has format version {metadata['version']}, from a newer genloop; this one "
            f"reads up to version {VERSION}. Upgrade genloop."
        )


def _wrong_model_error(path: Path, runtime: Runtime, precision: str | None = None) -> ArgumentError:
    if precision not in (None, runtime.plan.precision):
        return ArgumentError(
            f"{path} was saved from another model: its precision was {precision!r:.20}, and "
            f"{runtime.name} is loaded in {runtime.plan.precision!r}. Load the model that it was "
            "saved from, in that precision."
        )
    return ArgumentError(
        f"{path} was saved from another model, or another precision, than {runtime.name}. Load "
        "the model that it was saved from."
    )


def _restore_sequence(
    runtime: Runtime, layout: Mapping[str, Any], tensors: Tensors, path: Path
) -> Sequence:
    """Rebuild a sequence from a saved file's tokens and media, leaving the KV cache empty.

    `layout` is the file's JSON description of the sequence. Invalid tokens or lengths are refused.
    """
    tokens = checked_token_ids(tensors["tokens"], runtime.vocab_size)
    runtime.prompt_encoder.check_length(len(tokens))
    listed = layout.get("media") or [("image", *entry) for entry in layout.get("images", ())]
    media = [
        MediaSpan(kind, start, tensors[f"features/{index}"], bytes.fromhex(digest))
        for index, (kind, start, digest) in enumerate(listed)
    ]
    if not {span.kind for span in media} <= set(runtime.decoder.media_kinds):
        raise _wrong_model_error(path, runtime)
    length, computed, prompt_length = layout["length"], layout["trusted"], layout["prompt_length"]
    counts = computed, prompt_length, *(at for span in media for at in (span.start, span.end))
    if any(type(count) is not int or not 0 <= count <= len(tokens) for count in counts) or not (
        type(length) is int and computed <= length <= runtime.context_length
    ):
        raise ValueError("its lengths disagree")
    sequence = runtime.engine.new_sequence()
    sequence.extend(tokens, media)
    sequence.set_prompt_length(prompt_length)
    return sequence


def _cache_encodings(runtime: Runtime) -> dict[str, str]:
    """Describe how each KV cache tensor's values are encoded: its quantization and RoPE scaling.

    Return `{tensor name: description}`, leaving out tensors that have neither. A saved file stores
    this result, so that a model with different settings knows not to reuse the file's cache.
    """
    plan = runtime.plan
    # Scaling such as LongRoPE rotates keys differently once a sequence passes these lengths.
    # Saved files hold this wording, so it must not change.
    rope_thresholds = "".join(f" switch at {length}" for length in plan.rope_thresholds)
    tensors = (tensor for group in plan.groups for tensor in group.tensors)
    return {t.past: t.encoding + rope_thresholds for t in tensors if t.encoding or rope_thresholds}


def _mismatched_encodings(runtime: Runtime, layout: Mapping[str, Any]) -> set[str]:
    """Name the saved KV tensors whose quantization or RoPE scaling differs from this model's.

    `layout` is the saved file's JSON description of its sequence.
    """
    saved = layout.get("encodings", {})
    return {name for name, _ in _cache_encodings(runtime).items() ^ saved.items()}


def _export_checkpoints(
    sequence: Sequence, saved_length: int, tensors: Tensors
) -> dict[int, dict[str, int]]:
    """Add up to two earlier snapshots of a model's recurrent state to `tensors`, for saving.

    Recurrent state cannot be truncated as a KV cache can, so a restored sequence needs a snapshot
    (checkpoint) to rewind to. Each snapshot also includes any sliding-window KV cache.

    Return `{number of tokens at the snapshot: {tensor name: its first token position}}`.
    """
    # These two snapshots make it cheap to redo the last token, or the whole completion.
    wanted = len(sequence.tokens) - 1, sequence.prompt_length - 1
    starts: dict[int, dict[str, int]] = {}
    # The main saved cache already has the state at `saved_length`.
    for length in {sequence.resume_point(max(n, 0)) for n in wanted} - {0, saved_length}:
        for name, start, rows in sequence.cache.export_checkpoint(length):
            tensors[f"checkpoint/{length}/{name}"] = rows
            # A window starts at its oldest token. Recurrent state is stored at `length - 1`.
            starts.setdefault(length, {})[name] = start
    return starts


def _load_rows(
    runtime: Runtime, sequence: Sequence, layout: Mapping[str, Any], tensors: Tensors
) -> None:
    """Fill a sequence's KV cache from a saved file's tensors.

    If the saved cache is incompatible, as when it has another `kv_precision`, the sequence's cache
    stays empty. The engine later recomputes it from the tokens.
    """
    length, computed = layout["length"], layout["trusted"]
    rows = _compatible_rows(runtime, tensors, "cache", layout["starts"], length)
    checkpoints = {
        int(at): _compatible_rows(runtime, tensors, f"checkpoint/{at}", starts, int(at))
        for at, starts in layout.get("checkpoints", {}).items()
    }
    with runtime.engine.locked("to restore the cache"):
        if computed and not _mismatched_encodings(runtime, layout):
            sequence.load_cache(rows, length, computed, checkpoints)
            if "hidden" in tensors:
                sequence.load_hidden(tensors["hidden"])


def _compatible_rows(
    runtime: Runtime, tensors: Tensors, prefix: str, starts: Mapping[str, Any], length: int
) -> SavedRows:
    """Pick out the tensors of a saved KV cache whose dtype and shape fit this model.

    `prefix` says which cache in the file to read, such as "cache" or "checkpoint/40". That cache
    has `length` tokens. `starts` gives each tensor's first token position, which is above 0 if a
    sliding window dropped older tokens. Return `{tensor name: (first position, values)}`.
    """
    rows = {}
    for tensor in (tensor for group in runtime.cache_specs for tensor in group.tensors):
        start, values = starts.get(tensor.name), tensors.get(f"{prefix}/{tensor.name}")
        if values is None or type(start) is not int or start < 0:
            continue
        shape = tensor.heads, length - start, tensor.head_size
        if (values.shape, values.dtype) == (shape, STORAGE_TYPES[tensor.dtype]):
            rows[tensor.name] = start, values
    return rows


def _recompute_and_check(
    runtime: Runtime, sequence: Sequence, layout: Mapping[str, Any], tensors: Tensors, path: Path
) -> None:
    """Rebuild a sequence's KV cache from its tokens, and check that this model saved the file.

    Normally the model's hash in the file shows that. But two versions of genloop may convert the
    same model to different ONNX files, so here the rebuilt and saved caches are compared instead.

    Raise ArgumentError if they differ greatly. Warn if they differ moderately, which suggests
    another precision or a fine-tune.
    """
    names = {f"cache/{t.name}" for group in runtime.cache_specs for t in group.tensors}
    saved = {name for name in tensors if name.startswith("cache/")}
    if saved not in (names, set()):
        raise _wrong_model_error(path, runtime)
    if not (computed := layout["trusted"]):
        return
    prefix, unlike = runtime.engine.new_sequence(), _mismatched_encodings(runtime, layout)
    prefix.extend(sequence.tokens, sequence.media)
    prefix.truncate(computed)
    compute_pending(runtime.engine, [prefix])
    with runtime.engine.locked("to restore the cache"):
        distances = [
            _relative_distance(rows, start, tensors[f"cache/{name}"], layout["starts"][name])
            for name, start, rows in prefix.cache.export()
            if name not in unlike
        ]
    # If no rows can be compared, the file is accepted with a warning.
    distance = float(np.mean(distances or [_RELATED_MODEL_DISTANCE]))
    if distance > _RELATED_MODEL_DISTANCE:
        runtime.engine.release(prefix)
        raise _wrong_model_error(path, runtime)
    if distance > _SAME_MODEL_DISTANCE:
        warn(
            f"{path} seems to be from another precision or fine-tune of {runtime.name}. Its tokens "
            "are kept, and its cache is computed afresh."
        )
    sequence.adopt_cache(prefix, computed)


def _relative_distance(
    rows: NDArray[Any], start: int, saved: NDArray[Any], saved_start: int
) -> float:
    """Return the median relative L2 distance between a recomputed KV tensor and a saved KV tensor.

    The tensors begin at token positions `start` and `saved_start`. Only the overlap is compared.
    """
    if saved.shape[::2] != rows.shape[::2]:
        return math.inf
    first = max(start, saved_start)
    ours = as_float32(rows[:, first - start :])
    theirs = as_float32(saved[:, first - saved_start :][:, : ours.shape[1]])
    errors, sizes = (np.linalg.norm(x, axis=(0, 2)) for x in (ours - theirs, ours))
    # The median ignores the few tokens that rounding routes to other experts in an MoE model.
    return float(np.median(errors / np.maximum(sizes, 1e-30))) if errors.size else 0.0
