"""No model uses a device while another captures a graph. A fake session stands in for CUDA's."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from genloop.api.model import runtime_of
from genloop.decoder.ort.capture import CAPTURE_GUARD, CapturedStepCache
from genloop.providers.table import PROVIDERS
from genloop.runtime import runtime
from support import fresh_model


class Model:
    """A fake model that is its own session, and records the graph id of each run."""

    def __init__(self, on_capture=lambda: None):
        self.lock, self.runs, self._on_capture = threading.RLock(), [], on_capture
        self._steps = CapturedStepCache(self, PROVIDERS["cuda"].capture)
        CAPTURE_GUARD.register(self.lock)

    def run_with_iobinding(self, io, options):
        graph_id = int(options.get_run_config_entry("gpu_graph_id"))
        is_capture = graph_id > 0 and graph_id not in self.runs
        self.runs.append(graph_id)
        if is_capture:
            self._on_capture()

    def step(self, key=0):
        with self.lock:
            step = self._steps.find(key) or self._steps.add(key, SimpleNamespace(io=None), [])
            self._steps.run(step)


@contextmanager
def in_another_thread(context):
    with ThreadPoolExecutor(1) as thread:
        thread.submit(context.__enter__).result()
        yield
        thread.submit(context.__exit__, None, None, None).result()


@pytest.mark.parametrize("is_loading", [False, True])
def test_a_step_runs_uncaptured_until_other_models_pause(is_loading):
    model, other = Model(), Model()
    with in_another_thread(CAPTURE_GUARD.loading() if is_loading else other.lock):
        model.step()
    model.step()
    with in_another_thread(other.lock):
        model.step()  # A replay waits for nobody.
    assert model.runs == [-1, 1, 1]


def test_two_busy_models_both_capture_and_never_beside_the_other():
    allocating, clashes = set(), []

    def capture():
        for _ in range(2):
            clashes.extend(allocating)
            time.sleep(0.001)

    def work(model):
        for key in range(60):
            with model.lock:
                allocating.add(model)
                time.sleep(0.001)
                allocating.remove(model)
                model.step(key % 20)
            time.sleep(0.001)

    models = [Model(capture), Model(capture)]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, models))
    assert clashes == []
    assert all(max(model.runs) > 0 for model in models)


def test_a_spoilt_capture_leaves_its_step_uncaptured():
    def spoil():
        raise RuntimeError("operation not permitted when stream is capturing")

    model = Model(spoil)
    model.step(), model.step()
    assert model.runs == [1, -1, -1]


def test_a_real_load_puts_off_captures(monkeypatch):
    model, open_model = Model(), runtime.open_model

    def step_and_open(*arguments):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(model.step).result()
        return open_model(*arguments)

    monkeypatch.setattr(runtime, "open_model", step_and_open)
    fresh_model("gemma2-oga-gqa")
    assert model.runs == [-1]


def test_a_model_on_a_device_puts_off_captures_during_its_steps(on_hip):
    model, other = Model(), on_hip("edge-split-gqa")
    with in_another_thread(runtime_of(other).engine.locked()):
        model.step()
    assert model.runs == [-1]
