"""Runs a batch job on Ray Data, with one model for each worker."""

import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import astuple
from pathlib import Path
from typing import Any

import genloop
from genloop.jobs import lines
from genloop.jobs.connecting import ray_connection
from genloop.jobs.lines import InputLine, OutputRecord
from genloop.processes.environment import EnvVars, set_env_vars
from genloop_models.source import adapters, hub, identity

_LINES_PER_BLOCK = 32


class _RayWorker:
    """A Ray actor that loads the model once, and generates completions for blocks of input."""

    def __init__(
        self, source: str, load_args: dict[str, Any], options: dict[str, Any], environment: EnvVars
    ) -> None:
        set_env_vars(environment)
        self._source, self._load_args, self._options = source, load_args, options
        self._model: genloop.Model | None = None

    def __call__(self, block: dict[str, Any]) -> dict[str, list[str]]:
        # Ray would restart a worker that fails to construct, so the model is loaded here.
        try:
            self._model = self._model or genloop.load(self._source, **self._load_args)
            items = [InputLine(*json.loads(item)) for item in block["item"]]
            records = list(lines.generate_records(items, self._model, self._options))
        except genloop.GenloopError as error:
            records = [{"fatal": str(error)}]
        return {"record": [json.dumps(record) for record in records]}


def generate_on_ray(
    input_lines: Sequence[InputLine],
    address: str,
    num_workers: int | None,
    source: str,
    load_args: dict[str, Any],
    default_options: dict[str, Any],
) -> Iterator[OutputRecord]:
    """Run a batch job's input lines on the Ray cluster at `address`.

    Yield the output records in input order. Each worker calls `genloop.load(source, **load_args)`.
    `num_workers` defaults to one per GPU. If no GPU is used, it defaults to one per node.
    """
    if default_options.get("speculate") not in (None, False, "ngram"):
        raise genloop.ArgumentError("With --ray, --speculate can only be ngram or off.")
    with ray_connection(address) as (ray, worker_variables):
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        context = ray.data.DataContext.get_current()
        context.execution_options.preserve_order, context.enable_progress_bars = True, False
        resources = ray.cluster_resources()
        gpus = 0 if load_args.get("provider") == "cpu" else int(resources.get("GPU", 0))
        num_workers = num_workers or gpus or sum(node["Alive"] for node in ray.nodes())
        if num_workers > (slots := gpus or int(resources.get("CPU", 0))):
            raise genloop.ArgumentError(
                f"--workers is {num_workers}, and the cluster has room for {slots}."
            )
        cpus = max(int(resources.get("CPU", 0)) // num_workers, 1)
        source, load_args = _pin_model_and_adapter(source, load_args)
        load_args = {"threads": cpus} | load_args
        blocks = max(len(input_lines) // _LINES_PER_BLOCK, min(num_workers, len(input_lines)))
        rows = [{"item": json.dumps(astuple(item))} for item in input_lines]
        answers = ray.data.from_items(rows, override_num_blocks=blocks).map_batches(
            _RayWorker,
            batch_size=len(input_lines) // blocks,  # With GPUs, Ray insists on a number.
            compute=ray.data.ActorPoolStrategy(size=num_workers),
            fn_constructor_args=(source, load_args, default_options, worker_variables),
            num_cpus=cpus,
            num_gpus=1 if gpus else 0,
        )
        for row in answers.iter_rows():
            if "fatal" in (record := json.loads(row["record"])):
                raise genloop.GenloopError(f"A Ray worker failed: {record['fatal']}")
            yield record


def _pin_model_and_adapter(source: str, load_args: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Rewrite the arguments of `genloop.load` so that all Ray workers load the same weights."""
    is_known_here = Path(source).expanduser().exists() or hub.HUB_ID.fullmatch(source)
    may_be_adapter = is_known_here and "adapter" not in load_args
    if may_be_adapter and (adapter := identity.adapter_without_base(source)):
        source, load_args = str(adapters.base_model_of(adapter)), load_args | {"adapter": source}
    if "adapter" in load_args:
        load_args = load_args | {"adapter": _pin_source(load_args["adapter"])}
    return _pin_source(source), load_args


def _pin_source(source: str) -> str:
    """Return a model's path or Hub id in a form that names the same files on every Ray worker.

    A path is made absolute, because workers have their own working directories. A Hub id gets a
    commit hash, because workers may have cached different revisions of the model.
    """
    if (path := Path(source).expanduser()).exists():
        return str(path.absolute())
    return hub.pin_to_commit(source) if hub.HUB_ID.fullmatch(source) else source
