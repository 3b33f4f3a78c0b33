"""A stand-alone QMoE node, with which a provider is made to tune its kernels for a model's experts.

How many rows an expert gets depends on the tokens, so no run of the model itself meets them all.
"""

import numpy as np

from genloop.providers.device import Device, SessionConfig
from genloop_models.package.weights import GraphBytes
from genloop_models.planning.plan import ExpertShape
from genloop_models.store.memos import remembered


class SampleExperts:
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
        """One expert gets so many rows. The other gets one: a lone token has its own kernel."""
        scores = np.array([[1, 0]] * rows + [[0, 1]], np.float16)
        x = np.zeros((1, rows + 1, self._width), np.float16)
        self._session.run(None, {"x": x, "scores": scores})
