"""Runs the graphs that feed the decoder: token embedding, and the vision and audio encoders."""

import ctypes
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from genloop.decoder.floats import as_float32, to_storage_dtype
from genloop.decoder.inputs import ForwardBatch
from genloop.providers.memory import ONNX_TYPES
from genloop_kv import STORAGE_TYPES
from genloop_models.errors import ModelError, ProviderError
from genloop_models.package.media import ENCODER_FIELDS, FEATURE_INPUTS, MediaKind
from genloop_models.planning.plan import EMBEDDING_ROLES, Feed

_DTYPES = {"tensor(float)": "float32"} | {f"tensor({name})": name for name in STORAGE_TYPES}
_ENCODER_INPUTS: dict[MediaKind, set[str]] = {
    "image": {"pixel_values", "pixel_position_ids"},
    "audio": {"input_features", "input_features_mask"},
}


class HostIoSession:
    """A session whose inputs and outputs are small enough to pass through host arrays."""

    def __init__(self, session: ort.InferenceSession, name: str, known_inputs: set[str]) -> None:
        self._session = session
        self.inputs = {entry.name: entry for entry in session.get_inputs()}
        inputs = self.inputs.items()
        if unknown := [n for n, e in inputs if n not in known_inputs or e.type not in _DTYPES]:
            raise ModelError(f"{name} has inputs that genloop cannot fill: {', '.join(unknown)}.")
        self.outputs = [entry.name for entry in session.get_outputs()]

    def run(self, inputs: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        values = {}
        for name, entry in self.inputs.items():
            dtype = _DTYPES[entry.type]
            array = to_storage_dtype(inputs[name], dtype)
            values[name] = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array, ONNX_TYPES[dtype])
        results = self._session.run_with_ort_values(self.outputs, values)
        return dict(zip(self.outputs, map(_to_array, results), strict=True))


def _to_array(value: ort.OrtValue) -> NDArray[Any]:
    if value.element_type() != ONNX_TYPES["bfloat16"]:
        return np.array(value.numpy())
    words = ctypes.string_at(value.data_ptr(), 2 * math.prod(value.shape()))
    return np.frombuffer(words, np.uint16).reshape(value.shape())


class EncoderSession:
    """Runs a vision or audio encoder on onnxruntime, to turn an image or a clip into features."""

    def __init__(self, session: ort.InferenceSession, name: str, kind: MediaKind) -> None:
        self._graph = HostIoSession(session, name, _ENCODER_INPUTS[kind])
        self._role = ENCODER_FIELDS[kind]

    def encode(self, inputs: Mapping[str, NDArray[Any]]) -> NDArray[np.float32]:
        """Return the features of one image or audio clip, with a row for each of its tokens."""
        features = as_float32(self._graph.run(inputs)[self._graph.outputs[0]])
        if not np.isfinite(features).all():
            raise ProviderError(
                f"The {self._role} encoder's output is not finite (NaN or infinity). Its weights "
                "may be damaged, or an activation may have overflowed: try `genloop verify`."
            )
        return features.reshape(-1, features.shape[-1])


class Embedder:
    """Runs the token embedding graph, for models that keep it separate from the decoder."""

    def __init__(
        self, session: ort.InferenceSession, name: str, placeholder_ids: Mapping[MediaKind, int]
    ) -> None:
        self._graph = HostIoSession(session, name, {"input_ids", *FEATURE_INPUTS.values()})
        self._placeholder_ids = placeholder_ids
        self.outputs = self._graph.outputs

    def embed(self, step: ForwardBatch, feeds: Iterable[Feed]) -> dict[str, NDArray[Any]]:
        """Return the token embeddings that the decoder's ONNX graph takes as inputs.

        `feeds` describes the decoder's inputs, and each array is converted to the matching input's
        dtype and shape. The keys are "inputs_embeds" and, for some models, "per_layer_inputs".
        """
        outputs, embedded = self._run(step), {}
        for feed in feeds:
            if feed.role in EMBEDDING_ROLES:
                values = outputs[feed.role]
                if values.dtype != STORAGE_TYPES[feed.dtype]:
                    values = to_storage_dtype(values, feed.dtype)
                shape = (*values.shape[:2], *feed.shape[2:]) if feed.shape else values.shape
                embedded[str(feed.role)] = values.reshape(shape)
        return embedded

    def _run(self, step: ForwardBatch) -> dict[str, NDArray[Any]]:
        """Run the embedding graph on a step's tokens, and return the outputs by name.

        The outputs are `inputs_embeds` and, for some models, `per_layer_inputs`. Image and audio
        features replace the embeddings of their placeholder tokens.
        """
        taken = {kind: name for kind, name in FEATURE_INPUTS.items() if name in self._graph.inputs}
        features = {name: self._feature_rows(step, kind) for kind, name in taken.items()}
        outputs = self._graph.run({"input_ids": step.tokens, **features})
        if left := [span for span in step.media if span.kind not in taken]:
            embeds = outputs["inputs_embeds"] = np.array(as_float32(outputs["inputs_embeds"]))
            length = step.caches[0].length
            for span in left:
                embeds[0, span.start - length : span.end - length] = span.features
        return outputs

    def _feature_rows(self, step: ForwardBatch, kind: MediaKind) -> NDArray[np.float32]:
        """Return a row of encoder features for each image or audio placeholder token in the step.

        Only placeholders of this `kind` are included. If the model itself generated a placeholder
        token, there is no matching media, so the row is all zeros.
        """
        is_placeholder = (step.tokens == self._placeholder_ids.get(kind)).ravel()
        spans = [span for span in step.media if span.kind == kind]
        if not spans:
            width = self._graph.inputs[FEATURE_INPUTS[kind]].shape[-1]
            shape = int(is_placeholder.sum()), width if isinstance(width, int) else 0
            return np.zeros(shape, np.float32)
        rows = np.zeros((step.tokens.size, spans[0].features.shape[1]), np.float32)
        for span in spans:
            first = span.start - step.caches[0].length
            rows[first : first + len(span.features)] = span.features
            is_placeholder[first : first + len(span.features)] = True
        return rows.compress(is_placeholder, axis=0)
