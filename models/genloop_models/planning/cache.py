"""Caches a model's analysed and rewritten ONNX graphs on disk, to speed up later loads.

Importing the ONNX graph libraries takes longer than loading a small model. So the code that needs
those libraries is imported only on a cache miss.
"""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from genloop_models.package.package import Package
from genloop_models.planning.draft_plan import DraftStep, TargetTensors
from genloop_models.planning.prepared import PlanOptions, PreparedModel
from genloop_models.store import graphs
from genloop_models.store.fingerprints import file_fingerprint

T = TypeVar("T")


def prepare_model(package: Package, options: PlanOptions) -> PreparedModel:
    """Rewrite a package's ONNX graphs for a provider, or load the cached result from disk.

    The result also has a `Plan`, which tells the runtime how to call the graphs.
    """

    def build(scratch: Path | None) -> PreparedModel:
        from genloop_models.planning.planner import make_plan

        return make_plan(package, options, weights_folder=scratch)

    return load_or_build(package, options, PreparedModel, build)


def prepare_draft_step(
    draft_folder: Path,
    target_package: Package,
    target_tensors: TargetTensors,
    options: PlanOptions,
    error_prefix: str,
) -> DraftStep:
    """Return an ONNX graph that runs Gemma's assistant draft model for one token.

    The result is cached on disk. `draft_folder` holds the converted draft model. If that model does
    not fit the target model, raise an ArgumentError whose message starts with `error_prefix`.
    """

    def build(scratch: Path | None) -> DraftStep:
        from genloop_models.planning.assistant.planner import make_draft_step

        return make_draft_step(draft_folder, target_package, target_tensors, options, error_prefix)

    files = sorted(path.resolve() for path in draft_folder.iterdir() if path.is_file())
    key = file_fingerprint(files), target_tensors
    return load_or_build(target_package, options, DraftStep, build, extra_key=key)


def load_or_build(
    package: Package,
    options: PlanOptions,
    result_type: type[T],
    build: Callable[[Path | None], T],
    extra_key: object = None,
) -> T:
    """Return the result of `build`, using a disk cache.

    A cached result is reused while the package, the options and `extra_key` are unchanged. So
    `extra_key` must cover anything else that the result depends on. `build` is passed a folder for
    any new weight files, or None if the cache is not writable.
    """

    def list_inputs() -> list[str]:
        from genloop_models.graph.file import data_files

        names = package.graphs.names()
        weights = [file for name in names for file in data_files(package.folder, name)]
        for file in weights:
            file.check(package.folder)
        return [*names, *(file.name for file in weights)]

    # The order of a set's items differs between processes, so sets are sorted for the key.
    capabilities = {
        name: sorted(value) if isinstance(value, frozenset) else value
        for name, value in vars(options.capabilities).items()
    }
    key = package.graphs, vars(options) | {"capabilities": capabilities}, extra_key
    settings = package.model_type, package.io_names, package.head_size, package.kv_heads
    return graphs.load_or_build(package.folder, key, settings, list_inputs, result_type, build)
