"""Runs a batch job on Ray Data, with one model for each worker."""

import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import astuple
from pathlib import Path
from typing import Any

import genloop
from genloop.jobs import lines
from genloop.jobs.connecting import connected
from genloop.jobs.lines import Item, Record
from genloop.processes.environment import Variables, set_variables
from genloop_models.source import adapters, hub, identity

_LINES_PER_BLOCK = 32


class _Worker:
    """A Ray actor that generates completions for blocks of a batch job's input lines.

    Each actor loads the model once.
    """

    def __init__(
        self, source: str, loading: dict[str, Any], options: dict[str, Any], variables: Variables
    ) -> None:
        set_variables(variables)
        self._source, self._loading, self._options = source, loading, options
        self._model: genloop.Model | None = None

    def __call__(self, block: dict[str, Any]) -> dict[str, list[str]]:
        # Ray would restart a worker that fails to construct, so the model is loaded here.
        try:
            self._model = self._model or genloop.load(self._source, **self._loading)
            items = [Item(*json.loads(item)) for item in block["item"]]
            records = list(lines.answer(items, self._model, self._options))
        except genloop.GenloopError as error:
            records = [{"fatal": str(error)}]
        return {"record": [json.dumps(record) for record in records]}


def answer_on_ray(
    items: Sequence[Item],
    address: str,
    workers: int | None,
    source: str,
    loading: dict[str, Any],
    options: dict[str, Any],
) -> Iterator[Record]:
    """Run a batch job's input lines on the Ray cluster at `address`.

    Yield the output records in input order. Each worker loads its model by passing `source` and the
    keyword arguments in `loading` to `genloop.load`. `options` has the default generation options.
    If `workers` is None, there is one worker per GPU, or one per node if no GPU is used.
    """
    if options.get("speculate") not in (None, False, "ngram"):
        raise genloop.ArgumentError("With --ray, --speculate can only be ngram or off.")
    with connected(address) as (ray, worker_variables):
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        context = ray.data.DataContext.get_current()
        context.execution_options.preserve_order, context.enable_progress_bars = True, False
        resources = ray.cluster_resources()
        gpus = 0 if loading.get("provider") == "cpu" else int(resources.get("GPU", 0))
        workers = workers or gpus or sum(node["Alive"] for node in ray.nodes())
        if workers > (slots := gpus or int(resources.get("CPU", 0))):
            raise genloop.ArgumentError(
                f"--workers is {workers}, and the cluster has room for {slots}."
            )
        cpus = max(int(resources.get("CPU", 0)) // workers, 1)
        source, loading = _for_every_worker(source, loading)
        blocks = max(len(items) // _LINES_PER_BLOCK, min(workers, len(items)))
        rows = [{"item": json.dumps(astuple(item))} for item in items]
        answers = ray.data.from_items(rows, override_num_blocks=blocks).map_batches(
            _Worker,
            batch_size=len(items) // blocks,  # With GPUs, Ray insists on a number.
            compute=ray.data.ActorPoolStrategy(size=workers),
            fn_constructor_args=(source, {"threads": cpus} | loading, options, worker_variables),
            num_cpus=cpus,
            num_gpus=1 if gpus else 0,
        )
        for row in answers.iter_rows():
            if "fatal" in (record := json.loads(row["record"])):
                raise genloop.GenloopError(f"A Ray worker failed: {record['fatal']}")
            yield record


def _for_every_worker(source: str, loading: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Rewrite the arguments of `genloop.load` so that all Ray workers load the same weights.

    `source` is the model's path or Hub id, and `loading` has the keyword arguments. For both the
    model and any adapter, a path is made absolute and a Hub id is pinned to a commit.
    """
    is_known_here = Path(source).expanduser().exists() or hub.HUB_ID.fullmatch(source)
    if is_known_here and "adapter" not in loading and (adapter := identity.lone_adapter(source)):
        source, loading = str(adapters.base_of(adapter)), loading | {"adapter": source}
    if "adapter" in loading:
        loading = loading | {"adapter": _from_anywhere(loading["adapter"])}
    return _from_anywhere(source), loading


def _from_anywhere(source: str) -> str:
    """Return a form of a model's path or Hub id that means the same on every Ray worker.

    A path is made absolute, since a worker has a different working directory. A Hub id is pinned to
    a commit, since a worker may have downloaded a different commit.
    """
    if Path(source).exists():
        return str(Path(source).absolute())
    return hub.pinned(source) if hub.HUB_ID.fullmatch(source) else source
