"""Collects a model's default sampling settings, length limits, stop strings and banned tokens.

They come from generation_config.json and genai_config.json in the model folder. A transformers
setting that genloop does not support causes a warning.
"""

from dataclasses import dataclass
from typing import Any

from genloop.sampling.constraints import TokenBans
from genloop.sampling.options import RequestOptions
from genloop_models.errors import ArgumentError, ModelError
from genloop_models.package.package import Package
from genloop_models.package.section import Section

# transformers' keys that change its output and that genloop does not follow, each with the values
# at which it changes nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "min_length": (0,),
    "max_time": (),
    "num_return_sequences": (1,),
    "num_beam_groups": (1,),
    "penalty_alpha": (0,),
    "dola_layers": (),
    "guidance_scale": (1,),
    "encoder_repetition_penalty": (1,),
    "encoder_no_repeat_ngram_size": (0,),
    "exponential_decay_length_penalty": (),
    "sequence_bias": ([], {}),
    "force_words_ids": ([],),
    "constraints": ([],),
    "forced_bos_token_id": (),
    "forced_eos_token_id": (),
    "forced_decoder_ids": ([],),
    "token_healing": (False,),
    "watermarking_config": (),
}
# The same, for keys that matter only in sampling.
_UNSUPPORTED_IN_SAMPLING: dict[str, tuple[Any, ...]] = {
    "typical_p": (1,),
    "top_h": (),
    "epsilon_cutoff": (0,),
    "eta_cutoff": (0,),
}


@dataclass(frozen=True)
class ModelDefaults:
    """A model's default generation options and banned tokens, read from its config files."""

    options: RequestOptions
    max_length: int | None  # Of prompt plus completion, unless a request sets `max_new_tokens`.
    bans: TokenBans


def read_defaults(package: Package, vocab_size: int) -> ModelDefaults:
    config = Section.read(package.folder, "generation_config.json")
    given = {
        **package.sampling_defaults,
        "max_new_tokens": config.optional_count("max_new_tokens"),
        "min_new_tokens": config.optional_count("min_new_tokens"),
        "presence_penalty": config.get("presence_penalty", float),
        "frequency_penalty": config.get("frequency_penalty", float),
        "stop": config.values.get("stop_strings"),
    }
    try:
        options = RequestOptions().with_overrides(given, vocab_size)
    except ArgumentError as cause:
        raise ModelError(
            f"In generation_config.json or genai_config.json of {package.folder}: {cause}"
        ) from None
    unsupported = _UNSUPPORTED | (_UNSUPPORTED_IN_SAMPLING if options.temperature else {})
    for key, neutral in unsupported.items():
        if config.has(key) and config.values[key] not in neutral:
            config.warn(key, "is not supported and is ignored")
    max_length = config.optional_count("max_length") or package.max_length
    return ModelDefaults(options, max_length, _read_bans(config, package, vocab_size))


def _read_bans(config: Section, package: Package, vocab_size: int) -> TokenBans:
    """Read the banned tokens from generation_config.json.

    Ids beyond the vocabulary are ignored. Such ids occur when a text-only export of a multimodal
    model still bans image and audio tokens.
    """
    path, key = package.folder / "generation_config.json", "bad_words_ids"
    phrases = [Section({key: ids}, path).token_ids(key) for ids in config.list_of(key, list, [])]
    # As in transformers, this key cannot ban a stop token.
    words = [p[0] for p in phrases if len(p) == 1 and p[0] not in package.stop_ids]
    always = (*config.token_ids("suppress_tokens"), *words)
    first = config.token_ids("begin_suppress_tokens")
    return TokenBans(
        always=tuple(id_ for id_ in always if id_ < vocab_size),
        as_first_token=tuple(id_ for id_ in first if id_ < vocab_size),
        phrases=tuple(p for p in phrases if len(p) > 1 and max(p) < vocab_size),
    )
