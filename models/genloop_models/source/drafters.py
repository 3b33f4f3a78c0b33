"""Finding Gemma 4's assistant draft model, and converting it to ONNX."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from genloop_models.capabilities import Capabilities, Precision
from genloop_models.checkpoint.gguf.parts import find_parts, is_gguf, ollama_layers
from genloop_models.errors import ModelError
from genloop_models.families.assistant import Assistant, describe_assistant
from genloop_models.files import has_file, hub_snapshot_of, read_json
from genloop_models.package.assistant import EXPORTED_GRAPH, GRAPH, MODEL_TYPES, is_assistant
from genloop_models.package.variants import PRECISIONS, has_adapter, has_checkpoint
from genloop_models.planning.plan import Plan
from genloop_models.source import choices, gguf_files, hub
from genloop_models.source.choices import LoadRequest, PackageChoice, all_standalone
from genloop_models.source.needs import Needs
from genloop_models.source.opening import (
    Progress,
    Source,
    download_checkpoint,
    download_graph,
    gguf_among,
    list_files,
    local_path,
)
from genloop_models.store.conversions import conversion_of
from genloop_models.store.fingerprints import file_fingerprint
from genloop_models.store.memos import remembered


@dataclass(frozen=True)
class FoundAssistant:
    """A Gemma 4 assistant draft model on disk.

    The model may be a safetensors checkpoint, a GGUF file, ONNX from the mobius exporter, or ONNX
    that genloop has already converted.
    """

    folder: Path  # For GGUF, this is the file.
    assistant: Assistant

    def converted(self, plan: Plan, target: Capabilities, progress: Progress | None) -> Path:
        """Return the folder of this draft model in genloop's ONNX format.

        The draft model is converted if need be. `plan` describes the main model, and determines the
        precision of the conversion. `target` describes the execution provider.
        """
        if self.folder.is_dir() and has_file(self.folder, GRAPH):
            return self.folder
        from genloop_models import convert

        precision: Precision = next((p for p in PRECISIONS if p == plan.precision), "int4")
        if precision == "bf16" and not target.converts_to_bfloat16:
            precision = "fp32"
        if self.folder.is_file() and precision.startswith("int"):
            return convert.converted(self.folder, convert.AS_STORED, target, progress)
        return convert.converted(self.folder, precision, target, progress)


def find_assistant(source: Source) -> FoundAssistant:
    """Find the Gemma 4 assistant draft model at a path or Hub id.

    The model is downloaded if need be.
    """

    def require_assistant(config: dict[str, Any]) -> dict[str, Any]:
        if not is_assistant(config):
            found = f"is of type {config['model_type']!r:.60}" if "model_type" in config else ""
            raise ModelError(
                f"The drafter {source} {found or 'has no config.json with a model_type'}, and must "
                f"be of type {' or '.join(MODEL_TYPES)}. To draft with an ordinary model, use "
                "speculate."
            )
        return config

    def from_gguf(path: Path) -> FoundAssistant:
        config = json.loads(
            remembered(f"GGUF {file_fingerprint([path])}", lambda: _gguf_config(path))
        )
        return FoundAssistant(path, describe_assistant(require_assistant(config)))

    def read(folder: Path, files: list[str]) -> Assistant:
        config = require_assistant(read_json(folder, "config.json"))
        if not (has_checkpoint(files) or GRAPH in files or EXPORTED_GRAPH in files):
            raise ModelError(
                f"The drafter {source} has neither *.safetensors nor {EXPORTED_GRAPH}, nor the "
                f"{GRAPH} of a converted one."
            )
        if has_adapter(files):
            raise ModelError(f"The drafter {source} has an adapter, which a drafter cannot take.")
        return describe_assistant(config)

    def choose(files: list[str], download: hub.Download) -> None:
        if name := gguf_among(source, files, is_drafter=True):
            gguf_files.download(name, files, download)
            return
        read(download([name for name in files if name == "config.json"]), files)
        if GRAPH not in files and has_checkpoint(files):
            download_checkpoint(files, download)
        else:
            download_graph(GRAPH if GRAPH in files else EXPORTED_GRAPH, download)

    if (path := local_path(source)) and path.is_file() and is_gguf(path):
        is_in_ollama = str(source).startswith(gguf_files.OLLAMA)
        drafts = ollama_layers(path, "draft") if is_in_ollama else []
        return from_gguf(drafts[0] if drafts else path)
    if path:
        folder = path.parent if path.name in (GRAPH, EXPORTED_GRAPH) else path
        if not folder.is_dir():
            raise ModelError(f"The drafter {source} is a file. Give its folder instead.")
        files = list_files(folder)
    else:
        folder, files = hub.fetch(str(source), "drafter", choose)
    if name := gguf_among(source, files, is_drafter=True):
        return from_gguf(folder / name)
    return FoundAssistant(folder, read(folder, files))


def _gguf_config(path: Path) -> bytes:
    """Build the content of a Hugging Face `config.json` from a GGUF file's metadata."""
    from genloop_models.checkpoint.gguf.decoder import read_decoder
    from genloop_models.checkpoint.gguf.header import read_header

    config, _ = read_decoder(read_header(find_parts(path).shards))
    return json.dumps(config).encode()


class StoredDrafter:
    """Resolves a draft model's path or Hub id to its ONNX conversion.

    If the downloaded checkpoint has been deleted, a cached conversion is used, which avoids a
    second download. `announce` is called with a message about the size of any download.
    """

    def __init__(self, source: Source, announce: Callable[[str], None]) -> None:
        self._source, self._announce = source, announce
        standalone = (
            found
            for found in all_standalone(str(source), is_drafter=True)
            if not found.is_superseded
        )
        self._standalone = {found.choice.request: found.folder for found in standalone}
        self._found = self._find(next(iter(self._standalone.values()), source))
        self.assistant = self._found.assistant

    def converted(self, plan: Plan, target: Capabilities, progress: Progress | None) -> Path:
        """Return the folder of this draft model in genloop's ONNX format.

        The draft model is converted unless a conversion is cached. `plan` describes the main model,
        and determines the precision. `target` describes the execution provider.
        """
        name = choices.normal_name(self._source)
        request = LoadRequest(name, None, target.name, plan.precision, is_drafter=True)
        if request in self._standalone:
            return self._standalone[request]
        found = self._find(self._source) if self._standalone else self._found
        folder = found.converted(plan, target, progress)
        if hub_snapshot_of(found.folder) and (conversion := conversion_of(folder)):
            choices.remember(PackageChoice(request, str(conversion.folder)))
        return folder

    def _find(self, source: Source) -> FoundAssistant:
        def announce(pending: hub.Pending) -> bool:
            self._announce(Needs(pending.nbytes).summary(pending.hub_id))
            return True

        with hub.gated_by(announce):
            return find_assistant(source)
