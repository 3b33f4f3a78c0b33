"""Keeps the results of analysing and rewriting a model's graphs on disk, for later loads.

Importing the graph libraries takes longer than loading a small model. So the planners, which need
those libraries, are imported only on a cache miss.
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
    """Return a package's rewritten graphs, with the `Plan` that describes how to run them.

    The result comes from the disk cache if possible.
    """

    def build(scratch: Path | None) -> Prepared:
        from genloop_models.planning.planner import make_plan

        return make_plan(package, options, scratch=scratch)

    return cached(package, options, Prepared, build)


def prepare_draft_step(
    folder: Path, package: Package, fit: Fit, options: PlanOptions, refusal: str
) -> DraftStep:
    """Return the ONNX graph that drafts one token with Gemma's assistant draft model.

    The result comes from the disk cache if possible. `folder` holds the converted draft model, and
    `package` is the target model. `fit` lists the target model's tensors that the draft model
    reads. `refusal` starts the message of any ArgumentError.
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
    """Return the result of `build`, using a disk cache.

    A cached result is reused while the package, the options and `key` are unchanged. So `key` must
    cover anything else that the result depends on. `kind` is the result's type. `build` is passed a
    folder for any new weight files, or None if the cache is not writable.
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
