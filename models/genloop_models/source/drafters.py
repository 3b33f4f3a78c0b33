"""Finding Gemma 4's assistant draft model, and converting it to ONNX."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from genloop_models.capabilities import Capabilities, Precision
from genloop_models.checkpoint.gguf.parts import find_gguf_files, is_gguf, ollama_blobs
from genloop_models.errors import ModelError
from genloop_models.families.assistant import AssistantArchitecture, read_assistant
from genloop_models.files import has_file, hub_snapshot_of, read_json
from genloop_models.package.assistant import EXPORTED_GRAPH, GRAPH, MODEL_TYPES, is_assistant
from genloop_models.package.variants import PRECISIONS, has_adapter, has_checkpoint
from genloop_models.planning.plan import Plan
from genloop_models.source import choices, gguf_files, hub
from genloop_models.source.choices import LoadRequest, PackageChoice, standalone_conversions
from genloop_models.source.needs import ResourceNeeds
from genloop_models.source.opening import (
    Progress,
    Source,
    choose_gguf_file,
    download_checkpoint,
    download_graph,
    list_files,
    local_path,
)
from genloop_models.store.conversions import conversion_of
from genloop_models.store.fingerprints import file_fingerprint
from genloop_models.store.memos import memoise_on_disk


@dataclass(frozen=True)
class LocalAssistant:
    """A Gemma 4 assistant draft model on disk.

    The model may be a safetensors checkpoint, a GGUF file, ONNX from the mobius exporter, or ONNX
    that genloop has already converted.
    """

    path: Path  # For GGUF, this is the file.
    assistant: AssistantArchitecture

    def ensure_converted(
        self, target_plan: Plan, capabilities: Capabilities, progress: Progress | None
    ) -> Path:
        """Return the folder of this draft model in genloop's ONNX format, converting it if need be.

        `target_plan` describes the main model, and determines the precision of the conversion.
        """
        if self.path.is_dir() and has_file(self.path, GRAPH):
            return self.path
        from genloop_models import convert

        precision: Precision = next((p for p in PRECISIONS if p == target_plan.precision), "int4")
        if precision == "bf16" and not capabilities.converts_to_bfloat16:
            precision = "fp32"
        if self.path.is_file() and precision.startswith("int"):
            return convert.get_or_convert(self.path, convert.AS_STORED, capabilities, progress)
        return convert.get_or_convert(self.path, precision, capabilities, progress)


def find_assistant(source: Source) -> LocalAssistant:
    """Find a Gemma 4 "assistant" (Google's name for its draft model), downloading it if need be."""

    def require_assistant(config: dict[str, Any]) -> dict[str, Any]:
        if not is_assistant(config):
            found = f"is of type {config['model_type']!r:.60}" if "model_type" in config else ""
            raise ModelError(
                f"The drafter {source} {found or 'has no config.json with a model_type'}, and must "
                f"be of type {' or '.join(MODEL_TYPES)}. To draft with an ordinary model, use "
                "speculate."
            )
        return config

    def from_gguf(path: Path) -> LocalAssistant:
        text = memoise_on_disk(f"GGUF {file_fingerprint([path])}", lambda: _gguf_config(path))
        return LocalAssistant(path, read_assistant(require_assistant(json.loads(text))))

    def read(folder: Path, files: list[str]) -> AssistantArchitecture:
        config = require_assistant(read_json(folder, "config.json"))
        if not (has_checkpoint(files) or GRAPH in files or EXPORTED_GRAPH in files):
            raise ModelError(
                f"The drafter {source} has neither *.safetensors nor {EXPORTED_GRAPH}, nor the "
                f"{GRAPH} of a converted one."
            )
        if has_adapter(files):
            raise ModelError(f"The drafter {source} has an adapter, which a drafter cannot take.")
        return read_assistant(config)

    def choose(files: list[str], download: hub.Downloader) -> None:
        if name := choose_gguf_file(source, files, is_drafter=True):
            gguf_files.download(name, files, download)
            return
        read(download([name for name in files if name == "config.json"]), files)
        if GRAPH not in files and has_checkpoint(files):
            download_checkpoint(files, download)
        else:
            download_graph(GRAPH if GRAPH in files else EXPORTED_GRAPH, download)

    if (path := local_path(source)) and path.is_file() and is_gguf(path):
        is_in_ollama = str(source).startswith(gguf_files.OLLAMA_PREFIX)
        drafts = ollama_blobs(path, "draft") if is_in_ollama else []
        return from_gguf(drafts[0] if drafts else path)
    if path:
        folder = path.parent if path.name in (GRAPH, EXPORTED_GRAPH) else path
        if not folder.is_dir():
            raise ModelError(f"The drafter {source} is a file. Give its folder instead.")
        files = list_files(folder)
    else:
        folder, files = hub.fetch(str(source), "drafter", choose)
    if name := choose_gguf_file(source, files, is_drafter=True):
        return from_gguf(folder / name)
    return LocalAssistant(folder, read(folder, files))


def _gguf_config(path: Path) -> bytes:
    """Build the content of a Hugging Face `config.json` from a GGUF file's metadata."""
    from genloop_models.checkpoint.gguf.decoder import read_decoder
    from genloop_models.checkpoint.gguf.header import read_header

    config, _ = read_decoder(read_header(find_gguf_files(path).shards))
    return json.dumps(config).encode()


class DrafterResolver:
    """Turns a draft model's path or Hub id into ONNX files, downloading and converting if need be.

    A model that was converted earlier is not downloaded again, even if its checkpoint has been
    deleted. Before any download, `announce` is called with a message that gives the size.
    """

    def __init__(self, source: Source, announce: Callable[[str], None]) -> None:
        self._source, self._announce = source, announce
        standalone = standalone_conversions(str(source), is_drafter=True)
        self._standalone = {c.choice.request: c.folder for c in standalone if not c.is_outdated}
        self._local = self._find(next(iter(self._standalone.values()), source))
        self.assistant = self._local.assistant

    def ensure_converted(
        self, target_plan: Plan, capabilities: Capabilities, progress: Progress | None
    ) -> Path:
        """Return the folder of the draft model in genloop's ONNX format, converting it if need be.

        `target_plan` describes the main model, and determines the precision of the conversion.
        """
        name = choices.canonical_name(self._source)
        request = LoadRequest(name, None, capabilities.name, target_plan.precision, is_drafter=True)
        if request in self._standalone:
            return self._standalone[request]
        found = self._find(self._source) if self._standalone else self._local
        folder = found.ensure_converted(target_plan, capabilities, progress)
        if hub_snapshot_of(found.path) and (conversion := conversion_of(folder)):
            choices.remember(PackageChoice(request, str(conversion.folder)))
        return folder

    def _find(self, source: Source) -> LocalAssistant:
        def announce(pending: hub.PendingDownload) -> bool:
            self._announce(ResourceNeeds(pending.nbytes).summary(pending.hub_id))
            return True

        with hub.use_download_gate(announce):
            return find_assistant(source)
