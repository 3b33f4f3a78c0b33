"""The graphs in front of a split package's decoder: token embedding and the vision encoder."""

import ctypes
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from genloop.decoder.floats import as_float32, stored_as
from genloop.decoder.inputs import ForwardBatch
from genloop.providers.memory import ONNX_TYPES
from genloop_kv import STORAGE_TYPES
from genloop_models.errors import ModelError

_DTYPES = {"tensor(float)": "float32"} | {f"tensor({name})": name for name in STORAGE_TYPES}


class HostGraph:
    """A session whose inputs and outputs are small enough to pass through host arrays."""

    def __init__(self, session: ort.InferenceSession, name: str, known_inputs: set[str]) -> None:
        self._session = session
        self.inputs = {entry.name: entry for entry in session.get_inputs()}
        if unknown := [
            n
            for n, entry in self.inputs.items()
            if n not in known_inputs or entry.type not in _DTYPES
        ]:
            raise ModelError(f"{name} has inputs that genloop cannot fill: {', '.join(unknown)}.")
        self.outputs = [entry.name for entry in session.get_outputs()]

    def run(self, inputs: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        values = {}
        for name, entry in self.inputs.items():
            dtype = _DTYPES[entry.type]
            array = stored_as(inputs[name], dtype)
            values[name] = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array, ONNX_TYPES[dtype])
        results = self._session.run_with_ort_values(self.outputs, values)
        return dict(zip(self.outputs, map(_to_array, results), strict=True))


def _to_array(value: ort.OrtValue) -> NDArray[Any]:
    if value.element_type() != ONNX_TYPES["bfloat16"]:
        return np.array(value.numpy())
    words = ctypes.string_at(value.data_ptr(), 2 * math.prod(value.shape()))
    return np.frombuffer(words, np.uint16).reshape(value.shape())


class Embedder:
    def __init__(self, session: ort.InferenceSession, name: str, image_id: int | None) -> None:
        self._graph = HostGraph(session, name, {"input_ids", "image_features", "audio_features"})
        self._image_id = image_id
        self.outputs = self._graph.outputs

    def embed(self, step: ForwardBatch) -> dict[str, NDArray[Any]]:
        """`inputs_embeds` and, for models that have them, `per_layer_inputs`."""
        inputs: dict[str, NDArray[Any]] = {"input_ids": step.tokens}
        # The graph wants a row for every placeholder, even one that was sampled.
        is_placeholder = step.tokens == self._image_id
        for name in self._graph.inputs.keys() - inputs.keys():
            width = self._graph.inputs[name].shape[-1]
            count = int(is_placeholder.sum()) if name == "image_features" else 0
            inputs[name] = np.zeros((count, width if isinstance(width, int) else 0), np.float32)
        takes_images, length = "image_features" in inputs, step.caches[0].length
        if step.media and takes_images:
            rows = np.zeros((step.tokens.shape[1], step.media[0].features.shape[1]), np.float32)
            for image in step.media:
                rows[image.start - length : image.end - length] = image.features
            inputs["image_features"] = rows[is_placeholder[0]]
        outputs = self._graph.run(inputs)
        if step.media and not takes_images:
            embeds = outputs["inputs_embeds"] = np.array(as_float32(outputs["inputs_embeds"]))
            for image in step.media:
                embeds[0, image.start - length : image.end - length] = image.features
        return outputs
