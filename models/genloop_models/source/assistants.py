"""From what a user names as a drafter to a converted assistant on disk."""

from dataclasses import dataclass
from pathlib import Path

from genloop_models.capabilities import Capabilities, Precision
from genloop_models.errors import ModelError
from genloop_models.families.assistant import Assistant, describe_assistant
from genloop_models.files import has_file, read_json
from genloop_models.package.assistant import EXPORTED_GRAPH, GRAPH, MODEL_TYPES, is_assistant
from genloop_models.package.variants import PRECISIONS, has_adapter, has_checkpoint
from genloop_models.planning.plan import Plan
from genloop_models.source import hub
from genloop_models.source.opening import (
    Progress,
    Source,
    download_checkpoint,
    download_graph,
    list_files,
    local_path,
)


@dataclass(frozen=True)
class FoundAssistant:
    """An assistant's checkpoint, its export by mobius, or its conversion."""

    folder: Path
    assistant: Assistant

    def converted(self, plan: Plan, target: Capabilities, progress: Progress | None) -> Path:
        """Its converted folder. Unless it is converted already, it gets its target's precision."""
        if has_file(self.folder, GRAPH):
            return self.folder
        from genloop_models import convert

        precision: Precision = next((p for p in PRECISIONS if p == plan.precision), "int4")
        if precision == "bf16" and not target.converts_to_bfloat16:
            precision = "fp32"
        return convert.converted(self.folder, precision, target, progress)


def find_assistant(source: Source) -> FoundAssistant:
    """The assistant that `source` names, downloaded if need be."""

    def read(folder: Path, files: list[str]) -> Assistant:
        if not is_assistant(config := read_json(folder, "config.json")):
            found = f"is of type {config['model_type']!r:.60}" if "model_type" in config else ""
            raise ModelError(
                f"The drafter {source} {found or 'has no config.json with a model_type'}, and must "
                f"be of type {' or '.join(MODEL_TYPES)}. To draft with an ordinary model, use "
                "speculate."
            )
        if not (has_checkpoint(files) or GRAPH in files or EXPORTED_GRAPH in files):
            raise ModelError(
                f"The drafter {source} has neither *.safetensors nor {EXPORTED_GRAPH}, nor the "
                f"{GRAPH} of a converted one."
            )
        if has_adapter(files):
            raise ModelError(f"The drafter {source} has an adapter, which a drafter cannot take.")
        return describe_assistant(config)

    def choose(files: list[str], download: hub.Download) -> None:
        read(download([name for name in files if name == "config.json"]), files)
        if GRAPH not in files and has_checkpoint(files):
            download_checkpoint(files, download)
        else:
            download_graph(GRAPH if GRAPH in files else EXPORTED_GRAPH, download)

    if path := local_path(source):
        folder = path.parent if path.name in (GRAPH, EXPORTED_GRAPH) else path
        if not folder.is_dir():
            raise ModelError(f"The drafter {source} is a file. Give its folder instead.")
        return FoundAssistant(folder, read(folder, list_files(folder)))
    folder, files = hub.fetch(str(source), "drafter", choose)
    return FoundAssistant(folder, read(folder, files))
