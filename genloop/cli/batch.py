"""`genloop batch`: generates a completion for each prompt in a JSONL file."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from genloop import DEFAULT_MODEL
from genloop.cli import flags
from genloop.cli.terminal import note


@flags.load_flags()
@flags.generation_flags("images", "audio", "system")
def batch(
    source: Annotated[
        Path,
        typer.Argument(
            metavar="IN.jsonl", help="The prompts, one JSON object per line. - reads stdin."
        ),
    ],
    output: Annotated[
        Path, Option("--output", "-o", help="The file of answers, in order. A rerun resumes it.")
    ],
    model: flags.ModelOption = DEFAULT_MODEL,
    ray: Annotated[str | None, Option(help="Run on the Ray cluster at this address.")] = None,
    workers: Annotated[
        int | None, Option(min=1, help="The number of Ray workers. Default: one per GPU or node.")
    ] = None,
    *,
    options: flags.Given,
    loading: flags.Given,
) -> None:
    """Generate a completion for each line of a JSONL file."""
    from genloop.jobs import journal, lines
    from genloop.progress import progress_bar

    options = flags.read_options(options)
    deciding = {name: value for name, value in options.items() if name != "speculate"}
    model_name = Path(model).absolute().name  # Not its path, so that a job can move.
    job = [model_name, loading.get("precision"), deciding, *_adapter_digest(model, loading)]
    job += [loading["kv_precision"]] if "kv_precision" in loading else []
    items, strays = lines.read(source, job)
    if strays:
        note(
            f"warning: these keys of {source} are not options and are ignored: {', '.join(strays)}"
        )
    identify = partial(_identity, model, loading, on_ray=bool(ray))
    with (
        journal.Journal(output, source, items, identify) as record,
        progress_bar("Answering") as report,
    ):
        remaining = items[record.done :]
        if record.done:
            note(f"Resuming: {record.done:,} of {len(items):,} lines are done.")
        if remaining and not record.knows_its_model:
            note(f"An earlier genloop began {output}, so only its model's name can be checked.")
        if not remaining:
            answers = iter(list[lines.Record]())
        elif ray:
            from genloop.jobs.cluster import answer_on_ray

            answers = answer_on_ray(remaining, ray, workers, model, loading, options)
        else:
            loaded = flags.open_model(model, loading)
            answers = lines.answer(remaining, loaded, flags.with_draft_model(options, loading))
        for answer in answers:
            record.append(answer)
            if "error" in answer:
                note(f"{source}, line {answer['line']}: {answer['error']}")
            report(record.done, len(items))
    note(f"Wrote {output}: {record.done - record.failed:,} answered, {record.failed:,} failed.")
    raise typer.Exit(int(record.failed > 0))


def _adapter_digest(model: str, loading: flags.Given) -> list[str]:
    """Return the digest of the LoRA adapter in use, as a one-item list.

    The list is empty if there is no adapter. A path would not identify the adapter, since further
    training often writes to the same folder.
    """
    from genloop_models.package.variants import has_adapter
    from genloop_models.source.opening import list_files, open_adapter

    if "adapter" in loading:
        return [open_adapter(loading["adapter"]).digest]
    return [open_adapter(model).digest] if has_adapter(list_files(Path(model).expanduser())) else []


def _identity(model: str, loading: flags.Given, on_ray: bool) -> str:
    """Return a short hash that identifies the model.

    The hash prevents `genloop batch` from resuming an output file with a different model. `on_ray`
    means that the model runs on a Ray cluster, so its files may be absent from this machine.
    """
    from genloop.runtime.loading import LoadOptions
    from genloop_models.source import hub, identity
    from genloop_models.store.fingerprints import digest

    if on_ray and not (Path(model).expanduser().exists() or hub.HUB_ID.fullmatch(model)):
        return digest(model)[:12]  # The model is only on the Ray workers' disks.
    options = LoadOptions(**loading).checked()
    target = options.target().provider.capabilities
    return identity.identify(model, options.precision, target)[:12]
