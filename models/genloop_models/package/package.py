"""Reading the configuration files of an ONNX model package.

KV cache shapes and sliding window sizes are not read here. `genloop_models.planning` takes them
from the ONNX graph itself.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from genloop_models.errors import unsupported_model_error
from genloop_models.package.adapter import Adapter
from genloop_models.package.media import MediaKind, MediaTokens
from genloop_models.package.section import Section
from genloop_models.package.variants import GENAI_CONFIG, GraphPaths

_ROOT_KEYS = "model search speculative engine"
_MODEL_KEYS = """type vocab_size context_length tokenizer_dir eos_token_id bos_token_id
    pad_token_id sep_token_id image_token_id audio_token_id video_token_id boa_token_id
    boi_token_id eoi_token_id bot_token_id eot_token_id bor_token_id eor_token_id
    vision_start_token_id decoder_start_token_id decoder embedding draft mtp vision speech"""
_DECODER_KEYS = """filename hidden_size head_size num_attention_heads num_key_value_heads
    num_hidden_layers layer_types shared_initializers run_options session_options inputs outputs
    conv_cache_size sliding_window pipeline fixed_prompt_length"""
_SEARCH_KEYS = """do_sample temperature top_k top_p repetition_penalty no_repeat_ngram_size
    random_seed min_length max_length batch_size num_beams num_return_sequences length_penalty
    early_stopping diversity_penalty blank_penalty past_present_share_buffer chunk_size"""
_CACHE_NAMES = {
    "past_key_names": "past_key_values.%d.key",
    "past_value_names": "past_key_values.%d.value",
    "present_key_names": "present.%d.key",
    "present_value_names": "present.%d.value",
    # For a cache that holds a layer's keys and values in one tensor.
    "past_names": "past_%d",
    "present_names": "present_%d",
}
_THRESHOLD_OPTIONS = {"multiRotaryCacheConcatOffset", "multi_rotary_cache_concat_offset"}
# Options that name a file or a library could read, write or run something outside the package.
_FILE_OPTION = re.compile(r"path|file|dir|librar|folder|dump|profiling|context_enable", re.I)
# onnxruntime would take the values of these options as memory addresses.
_POINTER_OPTION = re.compile(r"stream$|external_|instance$|^webgpuDevice$|ProcTable|queue", re.I)


@dataclass(frozen=True)
class Package:
    """A folder of ONNX graphs, and the settings that its configuration files declare."""

    folder: Path
    graphs: GraphPaths
    model_type: str  # Empty if none is declared.
    io_names: Mapping[str, str]  # The graph's own name for a standard input or output.
    # These two are used only where the graph leaves the shapes of its cache symbolic.
    head_size: int | None
    kv_heads: int | None
    context_length: int | None
    max_length: int | None
    bos_id: int | None
    pad_id: int | None
    stop_ids: tuple[int, ...]
    media_tokens: Mapping[MediaKind, MediaTokens]
    sampling_defaults: Mapping[str, float]  # Under the names of genloop's options.
    session_options: Mapping[str, str]
    provider_options: Mapping[str, Mapping[str, str]]  # By provider, in lower case.
    # The precision that the user asked of a package that has only one. The load checks it.
    requested_precision: str | None = None
    converter_id: str = ""  # Set only if the load was given a checkpoint, not ONNX files.
    adapter: Adapter | None = None  # The adapter that this load merged into the weights.
    precision_reason: str = ""  # Why the converter passed over its usual precision, if it did.

    @property
    def placeholder_ids(self) -> dict[MediaKind, int]:
        """Map each kind of media (image, audio) to the id of its placeholder token, if any."""
        declared = {kind: tokens.placeholder for kind, tokens in self.media_tokens.items()}
        return {kind: id_ for kind, id_ in declared.items() if id_ is not None}


def read_package(folder: Path, graphs: GraphPaths | None = None) -> Package:
    """Read the configuration of the ONNX model in `folder`.

    `graphs` names the model's ONNX files. By default the names come from genai_config.json.
    """
    genai, config = Section.read(folder, GENAI_CONFIG), Section.read(folder, "config.json")
    generation = Section.read(folder, "generation_config.json")
    model, search = genai.section("model"), genai.section("search")
    decoder, text = model.section("decoder"), config.section("text_config") or config
    for section, known in (
        (genai, _ROOT_KEYS),
        (model, _MODEL_KEYS),
        (decoder, _DECODER_KEYS),
        (search, _SEARCH_KEYS),
    ):
        section.warn_of_unknown(known.split())
    if model.has("draft"):
        model.warn(
            "draft", "is ignored. To draft with that model, load it and give it as speculate"
        )

    sections = generation, model, config, text

    def token(key: str) -> int | None:
        return next((id_ for s in sections for id_ in s.token_ids(key)), None)

    heads, hidden = text.optional_count("num_attention_heads"), text.optional_count("hidden_size")
    session = decoder.section("session_options")
    providers = session.section("provider_options")
    return Package(
        folder=folder,
        graphs=graphs or configured_graphs(model),
        model_type=config.get("model_type", str) or model.get("type", str) or "",
        io_names=_io_names(decoder),
        head_size=decoder.optional_count("head_size")
        or text.optional_count("head_dim")
        or (hidden // heads if hidden and heads else None),
        kv_heads=decoder.optional_count("num_key_value_heads")
        or text.optional_count("num_key_value_heads")
        or heads,
        context_length=_provider_rope_threshold(providers)
        or model.optional_count("context_length")
        or text.optional_count("max_position_embeddings")
        or text.optional_count("n_positions"),
        max_length=search.optional_count("max_length"),
        bos_id=token("bos_token_id"),
        pad_id=token("pad_token_id"),
        stop_ids=tuple(sorted({i for s in sections for i in s.token_ids("eos_token_id")})),
        media_tokens={
            "image": MediaTokens(*map(token, ("image_token_id", "boi_token_id", "eoi_token_id"))),
            "audio": MediaTokens(
                *map(token, ("audio_token_id", "boa_token_id", "eoa_token_index"))
            ),
        },
        sampling_defaults=_sampling_defaults(generation, search),
        session_options=_read_ort_options(session, skipped_key="provider_options"),
        provider_options={
            name.lower(): _read_ort_options(providers.section(name), "device_filtering_options")
            for name in providers.values
        },
    )


def configured_graphs(model: Section) -> GraphPaths:
    """Return the ONNX file names that the "model" section of genai_config.json lists."""
    if model.has("encoder"):
        raise unsupported_model_error(
            f"{model.path} describes an encoder-decoder model, such as Whisper or Marian. genloop "
            "runs only decoders, so run this one with onnxruntime-genai."
        )
    decoder = model.section("decoder")
    main, prefill = decoder.get("filename", str) or "model.onnx", None
    if pipeline := decoder.section("pipeline"):
        stages = [pipeline.section(name) for name in pipeline.values]
        decodes = [s for s in stages if s.get("run_on_token_gen", bool) is not False]
        prefills = [s for s in stages if s.get("run_on_prompt", bool) is not False]
        names = [stage.get("filename", str) for stage in (*decodes, *prefills)]
        if len(decodes) > 1 or len(prefills) > 1:
            raise unsupported_model_error(
                f"{model.path} describes a split pipeline, whose steps pass through several "
                f"graphs ({', '.join(pipeline.values):.100}). genloop needs each step to be one "
                "graph. Load the model's safetensors checkpoint, or an export that is not split."
            )
        if not (decodes and prefills and names[0] and names[1]):
            raise decoder.error("pipeline", "one whole prefill graph and one whole decode graph")
        main, prefill = names[0], names[1] if names[1] != names[0] else None
    # Other families' speech encoders take features that genloop does not compute.
    is_gemma4 = (model.get("type", str) or "").startswith("gemma4")
    # Qwen's encoder takes a grid of patches, which genloop does not make. Its text is still read.
    vision = model.section("vision")
    is_gridded = vision.section("inputs").has("image_grid_thw")
    mtp = model.section("mtp")
    return GraphPaths(
        main,
        prefill,
        model.section("embedding").get("filename", str) or None,
        None if is_gridded else vision.get("filename", str) or None,
        audio=(is_gemma4 and model.section("speech").get("filename", str)) or None,
        mtp=(mtp.flag("enabled", True) and mtp.get("filename", str)) or None,
    )


def _provider_rope_threshold(provider_options: Section) -> int | None:
    """Return the context limit that a provider's LongRoPE option imposes, or None.

    A LongRoPE model has one RoPE table for short sequences and another for long ones. Some exports
    make the execution provider switch tables, at a length set in `provider_options`. genloop does
    not support that switch, so it warns, and limits the context to that length.
    """
    # A prompt past this length needs the long table from its first token. But genloop prefills in
    # chunks, and the provider would use the short table for the early ones.
    for options in map(provider_options.section, provider_options.values):
        for key in options.values.keys() & _THRESHOLD_OPTIONS:
            if not (text := str(options.values[key])).isdecimal() or len(text) > 9:
                raise options.error(key, "a whole number")
            if length := int(text):
                options.warn(
                    key,
                    f"limits the context to {length:,} tokens. For longer ones, use an export "
                    "that chooses its rotary table in the graph, such as the CPU's",
                )
                return length
    return None


def mtp_package(package: Package) -> Package:
    """Return a separate `Package` for a model's multi-token prediction (MTP) head.

    The head takes the main model's hidden states as an input.
    """
    assert package.graphs.mtp is not None
    mtp = Section.read(package.folder, GENAI_CONFIG).section("model").section("mtp")
    hidden = mtp.section("inputs").value("hidden_states", str, "hidden_states")
    return replace(
        package,
        graphs=GraphPaths(package.graphs.mtp),
        io_names=_io_names(mtp) | {"target_hidden": hidden},
        head_size=mtp.optional_count("head_size") or package.head_size,
        kv_heads=mtp.optional_count("num_key_value_heads") or package.kv_heads,
    )


def _io_names(decoder: Section) -> dict[str, str]:
    """Return the names of the graph's inputs and outputs, as genai_config.json declares them.

    For example, the key "past_key_names" may map to "past_key_values.%d.key", where %d stands for
    the layer. KV cache names that the file omits get default values.
    """
    names = dict(_CACHE_NAMES)
    for section in (decoder.section("inputs"), decoder.section("outputs")):
        names |= {key: name for key in section.values if (name := section.get(key, str))}
    return names


def _sampling_defaults(generation: Section, search: Section) -> dict[str, float]:
    """Return the default sampling options. generation_config.json overrides genai_config.json."""

    def first(key: str, kind: type[float]) -> float | None:
        return next((v for s in (generation, search) if (v := s.get(key, kind)) is not None), None)

    kinds = dict.fromkeys(("temperature", "top_p", "min_p", "repetition_penalty"), float)
    found = {key: first(key, kind) for key, kind in (kinds | {"top_k": int}).items()}
    greedy = not first("do_sample", bool) or found["top_k"] == 1
    if greedy:
        # A top_k of 1 is dropped, or it would cancel a temperature that the caller gives.
        found |= {"temperature": 0.0, "top_k": None if found["top_k"] == 1 else found["top_k"]}
    elif found["temperature"] is None:
        found["temperature"] = 1.0
    found["top_p"] = found["top_p"] or None  # onnxruntime-genai writes 0 for "off".
    for key, neutral in (("num_beams", 1), ("no_repeat_ngram_size", 0)):
        for section in (generation, search):
            if section.get(key, int) not in (None, neutral):
                section.warn(key, "is not supported and is ignored")
    return {key: value for key, value in found.items() if value is not None}


def _read_ort_options(section: Section, skipped_key: str) -> dict[str, str]:
    """Return onnxruntime session or provider options from a JSON object, with values as strings.

    A downloaded model's JSON is untrusted, so options that give a file path, a library to load or a
    memory address are dropped. `skipped_key` is a nested object that is not itself an option.
    """
    options = {}
    for key, value in section.values.items():
        if key == skipped_key or value is None:
            continue
        text = str(int(value) if isinstance(value, bool) else value)
        if _FILE_OPTION.search(key) or _POINTER_OPTION.search(key) or re.search(r"[/\\]", text):
            if text not in ("", "0"):
                section.warn(key, "is ignored: a package may not name files or libraries to use")
        else:
            options[key] = text
    return options
