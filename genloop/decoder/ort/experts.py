"""Runs a stand-alone QMoE node, to make a provider tune its kernels for a model's experts.

How many rows an expert gets depends on the tokens, so no run of the model itself meets them all.
"""

import numpy as np

from genloop.providers.device import Device, SessionConfig
from genloop_models.package.weights import GraphBytes
from genloop_models.planning.plan import ExpertShape
from genloop_models.store.memos import remembered


class SampleExperts:
    """A session of two experts that have the same shape as the model's."""

    def __init__(self, device: Device, shape: ExpertShape) -> None:
        def build() -> bytes:
            from genloop_models.planning.helper_graphs import two_experts

            return two_experts(shape)

        content = remembered(f"two experts {shape}", build)
        self._session = device.session(
            GraphBytes("a helper graph", content, ".", 0, False), SessionConfig(1)
        )
        self._width = shape.width

    def run(self, rows: int) -> None:
        """Run one expert on so many rows.

        The other expert gets one more, because a step of a single token would use another kernel.
        """
        scores = np.array([[1, 0]] * rows + [[0, 1]], np.float16)
        x = np.zeros((1, rows + 1, self._width), np.float16)
        self._session.run(None, {"x": x, "scores": scores})
