"""Implements `Config` and `Model` from onnxruntime-genai (OGA), for loading a model."""

import json
import os
from pathlib import Path
from typing import Any

import genloop
from genloop.compat.genai.unsupported import (
    ModelNotSupportedError,
    PartlySupported,
    raise_unsupported,
)
from genloop.frontend import ModelHandle
from genloop.providers.table import PROVIDERS
from genloop.runtime.loading import LoadOptions
from genloop.runtime.runtime import Runtime
from genloop.text.codec import TextCodec
from genloop_models.errors import ArgumentError, GenloopError, ModelError, is_unsupported
from genloop_models.files import parse_json_number
from genloop_models.package.section import Section
from genloop_models.package.variants import GENAI_CONFIG

plugin_paths: dict[str, str] = {}  # The paths of registered provider plugins, by lower-case name.


class Config(PartlySupported):
    """A model's path, providers and search options, as in onnxruntime-genai's `Config`."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = path
        stored = Section.read(Path(path), GENAI_CONFIG) if Path(path).is_dir() else None
        self.search: dict[str, Any] = dict(stored.section("search").values) if stored else {}
        self._load_args: dict[str, Any] = {}
        self._provider_options: dict[str, dict[str, str]] = {}
        self._providers: list[str] = []
        if stored:
            session = stored.section("model").section("decoder").section("session_options")
            names = session.section("provider_options").values
            self._providers = [_normalize_provider(name) for name in names]

    def overlay(self, text: str) -> None:
        try:
            overlay = dict(json.loads(text, parse_float=parse_json_number))
        except (ValueError, TypeError) as cause:
            raise ArgumentError(f"The overlay is not a JSON object: {cause}") from None
        for key, value in _flatten(overlay):
            match key:
                case ("search", name):
                    self.search[name] = value
                case ("model", "decoder", "session_options", "intra_op_num_threads"):
                    self._load_args["threads"] = value
                case ("model", "speech", "config_filename") if not value:
                    pass  # OGA needs this to load a Gemma-4 package that has no audio.
                case _:
                    raise_unsupported(
                        f"Overlaying {'.'.join(key)}", "changes to the model's configuration"
                    )

    def clear_providers(self) -> None:
        self._providers = []

    def append_provider(self, name: str) -> None:
        self._providers.append(_normalize_provider(name))

    def set_provider_option(self, provider: str, name: str, value: str) -> None:
        provider = _normalize_provider(provider)
        self._provider_options.setdefault(provider, {})[name] = value
        self._providers += [] if provider in self._providers else [provider]

    def load_options(self) -> LoadOptions:
        """Convert this configuration to genloop's `LoadOptions`.

        Only the first execution provider in the configuration is used.
        """
        name = next(iter(self._providers), "cpu")
        options = self._provider_options.get(name, {})
        return LoadOptions(
            provider=_to_genloop_provider(name),
            ep_library=plugin_paths.get(name),
            device_id=int(options.get("device_id", 0)),
            prefill_chunk=int(self.search.get("chunk_size") or 0) or None,
            provider_options=options,
            needs_tokenizer=False,  # OGA reads the tokenizer only when a `Tokenizer` is made.
            **self._load_args,
        )


class Model(PartlySupported):
    """A loaded model, with the interface of onnxruntime-genai's `Model`."""

    def __init__(self, config: Config | str | os.PathLike[str]) -> None:
        config = config if isinstance(config, Config) else Config(config)
        options = config.load_options()
        try:
            runtime = Runtime(config.path, options)
        except ModelError as cause:
            if is_unsupported(cause):
                raise ModelNotSupportedError(str(cause)) from None
            raise
        self.handle = ModelHandle(genloop.Model(runtime))
        self.search = {key: value for key, value in config.search.items() if value is not None}

    def require_codec(self, feature: str) -> TextCodec:
        """Return the model's tokenizer and chat template, or raise an error if they cannot load.

        `feature` says what needs the tokenizer, such as "guidance", for the error message.
        """
        handle = self.handle
        if handle.codec is None:
            # The model was loaded without a tokenizer. Try again, to raise the error that says why.
            TextCodec.load(handle.package, handle.model.vocab_size)
        return handle.require_codec(feature)

    @property
    def type(self) -> str:
        package = self.handle.package
        config = Section.read(package.folder, GENAI_CONFIG)
        return config.section("model").get("type", str) or package.model_type

    @property
    def device_type(self) -> str:
        name = self.handle.model.provider
        return {"webgpu": "WebGPU", "hip": "AMDGPU"}.get(name, name.upper())


def is_provider_available(genai_name: str) -> bool:
    """Return whether the provider that onnxruntime-genai calls `genai_name` has a usable device."""
    try:
        name, plugin = _to_genloop_provider(genai_name), plugin_paths.get(genai_name)
        return bool(next(LoadOptions(name, ep_library=plugin).devices()))
    except GenloopError:
        return False


def _normalize_provider(name: str) -> str:
    return name.lower().removesuffix("executionprovider")


def _to_genloop_provider(genai_name: str) -> str:
    ours = next((name for name, spec in PROVIDERS.items() if genai_name in spec.config_names), None)
    if ours is None and genai_name not in plugin_paths:
        raise_unsupported(
            f"The provider {genai_name}", "a built-in provider of that name (register its plugin)"
        )
    return ours or genai_name


def _flatten(
    values: dict[str, Any], path: tuple[str, ...] = ()
) -> list[tuple[tuple[str, ...], Any]]:
    """Flatten nested dicts to a list of (path of keys, value) pairs."""
    return [
        leaf
        for key, value in values.items()
        for leaf in (
            _flatten(value, (*path, key)) if isinstance(value, dict) else [((*path, key), value)]
        )
    ]
