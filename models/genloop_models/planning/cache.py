"""Plans a package or a draft step, and caches the result on disk for later loads.

The planners import the graph libraries, which takes longer than loading a small model. So the
planners are imported only on a cache miss.
"""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from genloop_models.package.package import Package
from genloop_models.planning.draft_plan import DraftStep, Fit
from genloop_models.planning.prepared import PlanOptions, Prepared
from genloop_models.store import graphs
from genloop_models.store.fingerprints import file_fingerprint

T = TypeVar("T")


def prepare(package: Package, options: PlanOptions) -> Prepared:
    """Plan a package, or read its plan and graphs from the cache."""

    def build(scratch: Path | None) -> Prepared:
        from genloop_models.planning.planner import make_plan

        return make_plan(package, options, scratch=scratch)

    return cached(package, options, Prepared, build)


def prepare_draft_step(
    folder: Path, package: Package, fit: Fit, options: PlanOptions, refusal: str
) -> DraftStep:
    """Plan the draft step of the converted assistant in `folder`, or read it from the cache.

    `package` is the target model. `refusal` starts the message of any ArgumentError.
    """

    def build(scratch: Path | None) -> DraftStep:
        from genloop_models.planning.assistant.planner import make_draft_step

        return make_draft_step(folder, package, fit, options, refusal)

    files = sorted(path.resolve() for path in folder.iterdir() if path.is_file())
    return cached(package, options, DraftStep, build, key=(file_fingerprint(files), fit))


def cached(
    package: Package,
    options: PlanOptions,
    kind: type[T],
    build: Callable[[Path | None], T],
    key: object = None,
) -> T:
    """Return the result of `build`, from the cache if the package and the options are unchanged.

    `build` is given a folder for any new weights, or None. `key` must cover anything else that the
    result depends on.
    """

    def list_inputs() -> list[str]:
        from genloop_models.graph.file import data_files

        names = package.graphs.names()
        weights = [file for name in names for file in data_files(package.folder, name)]
        for file in weights:
            file.check(package.folder)
        return [*names, *(file.name for file in weights)]

    # The order of a set's items differs between processes, so sets are sorted for the key.
    target = {
        name: sorted(value) if isinstance(value, frozenset) else value
        for name, value in vars(options.target).items()
    }
    whole_key = package.graphs, vars(options) | {"target": target}, key
    settings = package.family, package.names, package.head_size, package.kv_heads
    return graphs.cached(package.folder, whole_key, settings, list_inputs, kind, build)
