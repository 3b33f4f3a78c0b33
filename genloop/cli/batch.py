"""`genloop batch`: generates a completion for each prompt in a JSONL file."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from genloop import DEFAULT_MODEL
from genloop.cli import flags
from genloop.cli.terminal import note


@flags.add_load_flags()
@flags.add_generation_flags("images", "audio", "system")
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
    options: flags.FlagValues,
    load_args: flags.FlagValues,
) -> None:
    """Generate a completion for each line of a JSONL file."""
    from genloop.jobs import journal, lines
    from genloop.progress import progress_bar

    options = flags.parse_options(options)
    output_options = {name: value for name, value in options.items() if name != "speculate"}
    model_name = Path(model).absolute().name  # Not its path, so that a job can move.
    job = [model_name, load_args.get("precision"), output_options]
    job += _adapter_digest(model, load_args)
    job += [load_args["kv_precision"]] if "kv_precision" in load_args else []
    items, ignored_keys = lines.read_input(source, job)
    if ignored_keys:
        keys = ", ".join(ignored_keys)
        note(f"warning: these keys of {source} are not options and are ignored: {keys}")
    identify = partial(_model_digest, model, load_args, on_ray=bool(ray))
    with (
        journal.JobOutputFile(output, source, items, identify) as output_file,
        progress_bar("Answering") as report,
    ):
        remaining = items[output_file.num_done :]
        if output_file.num_done:
            note(f"Resuming: {output_file.num_done:,} of {len(items):,} lines are done.")
        if remaining and not output_file.has_model_digest:
            note(f"An earlier genloop began {output}, so only its model's name can be checked.")
        if not remaining:
            answers = iter(list[lines.OutputRecord]())
        elif ray:
            from genloop.jobs.cluster import generate_on_ray

            answers = generate_on_ray(remaining, ray, workers, model, load_args, options)
        else:
            loaded = flags.open_model(model, load_args)
            options = flags.load_draft_model(options, load_args)
            answers = lines.generate_records(remaining, loaded, options)
        for answer in answers:
            output_file.append(answer)
            if "error" in answer:
                note(f"{source}, line {answer['line']}: {answer['error']}")
            report(output_file.num_done, len(items))
    failed = output_file.num_failed
    note(f"Wrote {output}: {output_file.num_done - failed:,} answered, {failed:,} failed.")
    raise typer.Exit(int(failed > 0))


def _adapter_digest(model: str, load_args: flags.FlagValues) -> list[str]:
    """Return a one-item list with the hash of the LoRA adapter in use, or `[]` if there is none.

    A batch job may resume only with the same adapter. Comparing paths would not ensure that,
    because further training often overwrites an adapter in place.
    """
    from genloop_models.package.variants import has_adapter
    from genloop_models.source.opening import list_files, open_adapter

    if "adapter" in load_args:
        return [open_adapter(load_args["adapter"]).digest]
    return [open_adapter(model).digest] if has_adapter(list_files(Path(model).expanduser())) else []


def _model_digest(model: str, load_args: flags.FlagValues, on_ray: bool) -> str:
    """Return a short hash that identifies the model, so that a job cannot resume with another.

    For a job on a Ray cluster (`on_ray`), the model's files may exist only on the cluster's
    machines. In that case the hash covers only the path.
    """
    from genloop.runtime.loading import LoadOptions
    from genloop_models.source import hub, identity
    from genloop_models.store.fingerprints import digest

    if on_ray and not (Path(model).expanduser().exists() or hub.HUB_ID.fullmatch(model)):
        return digest(model)[:12]  # The model is only on the Ray workers' disks.
    options = LoadOptions(**load_args).checked()
    capabilities = options.planning_device().provider.capabilities
    return identity.model_identity(model, options.precision, capabilities)[:12]
