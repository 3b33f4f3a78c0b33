"""Helpers for tests of the fused kernels, which run on the host and on any NVIDIA GPU."""

from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import numpy as np

import genloop
import host_gpu
from genloop.api.model import runtime_of
from genloop.decoder.fused.runner import FusedRunner
from genloop.engine.direct import all_logits, next_logits

LOADING = {"provider": "cuda", "prefill_chunk": 8, "fused_decode": True}


def on(device):
    """Return a context in which models are loaded on this device: "host" or "cuda"."""
    return host_gpu.as_the_device() if device == "host" else nullcontext()


def load(device, source, **options):
    with on(device):
        return genloop.load(source, **LOADING | options)


def computed(model, tokens):
    """Return a new sequence in which these tokens have been computed."""
    sequence = runtime_of(model).engine.new_sequence()
    sequence.extend(tokens)
    next_logits(runtime_of(model).engine, sequence)
    return sequence


def logits_in_steps_of(size, model, tokens):
    """Return the logits after every token, computed `size` tokens to a step."""
    sequence = runtime_of(model).engine.new_sequence()
    sequence.extend(tokens)
    return np.concatenate(list(all_logits(runtime_of(model).engine, sequence, size)))


@contextmanager
def recording_claims():
    """Yields a list that gets, for each step or draft that ran ahead, whether it was used."""
    claims, claim = [], FusedRunner._claim_run_ahead

    def recorded(runner, tokens, is_draft):
        ran_ahead = runner._ahead and runner._ahead.is_draft == is_draft
        submission = claim(runner, tokens, is_draft)
        if ran_ahead:
            claims.append(submission is not None)
        return submission

    with patch.object(FusedRunner, "_claim_run_ahead", recorded):
        yield claims
