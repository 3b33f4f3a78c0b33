"""Loads a model's multi-token prediction (MTP) head, for speculative decoding."""

from dataclasses import replace

from genloop.decoder.decoder import Decoder
from genloop.engine.cache_specs import cache_specs
from genloop.engine.engine import Engine
from genloop.engine.limits import step_limits
from genloop.runtime.loading import LoadOptions
from genloop.speculation.mtp import MtpProposer
from genloop_models.errors import ModelError, OutOfMemoryError, ProviderError, warn
from genloop_models.package.package import Package, mtp_package
from genloop_models.planning.cache import prepare_model
from genloop_models.planning.plan import Plan
from genloop_models.store.held import HeldFileSet


def open_mtp(
    package: Package, options: LoadOptions, decoder: Decoder, engine: Engine, files: HeldFileSet
) -> MtpProposer | None:
    """Load a model's multi-token prediction (MTP) head as a source of draft tokens.

    Return None if the model has no MTP head, or if graph rewrites are off. If the head is unusable,
    warn and return None, because the model can run without drafts.
    """
    if not (package.graphs.mtp and options.rewrite):
        return None
    device, provider = decoder.device, decoder.device.provider
    try:
        settings = options.plan_options(provider)
        settings = replace(settings, exposes_hidden=True, int8_cache=False, for_fused_kernels=False)
        prepared = prepare_model(mtp_package(package), settings)
        _require_compatible(prepared.plan, decoder.plan)
        # A profile of the head's session would overwrite the decoder's.
        session_config = replace(options.session_config(package, provider), profile_prefix="")
        held = prepared.graphs["decoder"].hold_open(files)
        head = Decoder(replace(prepared, graphs={"decoder": held}), device, session_config, {})
    except (ModelError, OutOfMemoryError, ProviderError) as reason:
        warn(f"The model's MTP head will not draft. {reason}")
        return None
    context_length = min(filter(None, (engine.limits.context_length, head.plan.position_limit)))
    limits = step_limits(
        head.plan, provider, context_length, options.prefill_chunk, max_image_tokens=0
    )
    limits = replace(limits, can_pad=False)  # Padding would have no hidden states.
    specs = cache_specs(head.plan, limits, provider)
    head_engine = Engine(head, specs, limits, files, engine.max_idle_bytes // 8)
    engine.pool.share_limit_with(head_engine.pool)
    return MtpProposer(engine, head_engine)


def _require_compatible(head_plan: Plan, target_plan: Plan) -> None:
    """Raise ModelError unless a multi-token prediction head fits the main model.

    The two must agree in vocabulary size, and in the width and dtype of their hidden states.
    """
    target = target_plan.programs["decoder"]
    given = [(o.dtype, o.width) for o in target.outputs if o.role == "every_hidden"]
    if not given:
        raise ModelError("The decoder does not give a hidden state for every token.")
    head = head_plan.programs["decoder"]
    taken = [(feed.dtype, *feed.shape[2:]) for feed in head.feeds if feed.role == "target_hidden"]
    returned = [(o.dtype, o.width) for o in head.outputs if o.role == "hidden"]
    is_same_vocab = head_plan.vocab_size == target_plan.vocab_size
    if not (given == taken == returned and is_same_vocab) or head.tokens:
        raise ModelError("Its hidden states or its vocabulary are not the decoder's.")
