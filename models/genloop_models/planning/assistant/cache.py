"""The disk cache that spares planning a draft step twice. cache.py does so for a decoder."""

import json
from dataclasses import asdict
from pathlib import Path

from genloop_models.package.package import Package
from genloop_models.package.weights import GraphBytes
from genloop_models.planning.assistant.plan import DraftStep, Fit
from genloop_models.planning.cache import options_key
from genloop_models.planning.prepared import PlanOptions, Prepared
from genloop_models.planning.step_program import from_json, to_json
from genloop_models.store.memos import file_signature, remembered


def prepare_draft_step(
    folder: Path, package: Package, target: Prepared, fit: Fit, options: PlanOptions, refusal: str
) -> DraftStep:
    """`folder` holds the converted assistant. `package` is its target, planned as `target`."""

    def build() -> bytes:
        from genloop_models.planning.assistant.planner import make_draft_step

        step = make_draft_step(folder, package, fit, options, refusal)
        facts = asdict(step) | {"lowering": to_json(step.lowering)}
        content: bytes = facts["graph"].pop("content")
        return json.dumps(facts).encode() + b"\n" + content

    names = [*package.graphs.names(), *(file.name for file in target.data_files)]
    paths = [*(package.folder / name for name in names), *filter(Path.is_file, folder.iterdir())]
    sources = file_signature(sorted(path.resolve() for path in paths))
    stored = remembered(f"draft step {sources} {fit} {options_key(options)}", build)
    header, _, content = stored.partition(b"\n")
    facts = json.loads(header)
    graph = GraphBytes.from_json(content, facts["graph"])
    facts |= {"problems": tuple(facts["problems"]), "lowering": from_json(facts["lowering"])}
    return DraftStep(**facts | {"graph": graph})
