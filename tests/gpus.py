"""Helpers for the providers' tests, with their only ways into a model's internals."""

import numpy as np
import pytest

from genloop.api.model import runtime_of
from genloop.engine import direct
from genloop.providers import discovery

only_cuda = pytest.mark.parametrize("provider", ["cuda"], indirect=True)


def skip_if_slow(provider, is_extra):
    """Skip a test case that `is_extra` if the provider runs on a software adapter."""
    if is_extra and not next(discovery.devices_to_try(provider, 0, None)).is_hardware:
        pytest.skip("a software adapter takes too long for every package")


def plan_of(model):
    return runtime_of(model).plan


def cache_of(generator):
    return generator._sequence.cache


def session_of(model):
    """Return the onnxruntime session that runs the model's text steps."""
    return runtime_of(model).decoder.runner().session


def captured(model):
    """Return the decoder's captured graphs."""
    return runtime_of(model).decoder.runner().captured_steps


def captured_drafts(model):
    """Return the drafter's captured graphs."""
    return runtime_of(model).decoder.drafter.captured_steps


def drafter_has_tuned_matmuls(model):
    return runtime_of(model).decoder.drafter._step.tuned_matmuls


def drafts_in_fused_step(model):
    return runtime_of(model).drafter.drafts_in_step


def fused_model(model):
    """Return the fused kernels' weights, launches and GPU."""
    return runtime_of(model).decoder.fused.model


def kernels_per_token(model):
    """Return how many kernels a fused step of one token launches, with the one that begins it."""
    return len(fused_model(model)._launches[1].kernels) + 1


def shared_weight_fractions(model):
    """Return, for each decoder graph, the share of its weights that the fused kernels hold."""
    decoder = runtime_of(model).decoder
    return [
        sum(own.weight.nbytes for own in decoder._shared_weights if own.graph == role)
        / decoder._graphs[role].weight_bytes
        for role in decoder.plan.programs
    ]


def reload_sessions(model):
    """Create the session of each decoder graph again: that for text, and any for images."""
    decoder = runtime_of(model).decoder
    decoder._runners.clear()
    for role in decoder.plan.programs:
        decoder.runner(role)


def pool_bytes(model):
    """Return the bytes of all of the model's cache blocks."""
    return runtime_of(model).engine.pool.held_bytes


def all_logits(model, tokens):
    """Return the logits after each of the tokens, from one prefill."""
    engine = runtime_of(model).engine
    (sequence := engine.new_sequence()).extend(tokens)
    return np.concatenate(list(direct.all_logits(engine, sequence)))


def mtp_logits(model, prompt, next_token):
    """Return the logits that the model's MTP head gives for the token after `next_token`."""
    runtime = runtime_of(model)
    (sequence := runtime.engine.new_sequence()).extend(prompt)
    direct.next_logits(runtime.engine, sequence)
    sequence.append(next_token)
    return runtime.mtp.predict(sequence)[0].logits()
