"""`genloop report`: runs every check and a benchmark, and writes a report to send to others."""

import os
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from genloop.cli import flags
from genloop.cli.bench import parse_shapes
from genloop.cli.terminal import format_table, note, write
from genloop_models.errors import ArgumentError


@flags.add_model_argument()
@flags.add_load_flags("ep_library", "prefix_cache_bytes")
def report(
    model: str,
    output: Annotated[
        Path, Option("--output", "-o", help="The folder for report.md and report.json.")
    ],
    libraries: Annotated[
        list[str] | None, Option("--ep-library", "-epl", help="The path of a provider plugin.")
    ] = None,
    prompts: Annotated[
        str,
        Option(
            "--prompt-lengths",
            "-l",
            help="Prompt lengths, with commas between. Any that exceed the context are left out.",
        ),
    ] = "128,2048",
    lengths: Annotated[
        str, Option("--generation-lengths", "-g", help="Answer lengths, with commas between.")
    ] = "128",
    repetitions: Annotated[
        int, Option("--repetitions", "-r", min=1, help="Timed runs at each length.")
    ] = 5,
    warmup: Annotated[
        int, Option("--warmup", "-w", min=0, help="Untimed runs at the start of each process.")
    ] = 1,
    rounds: Annotated[
        int, Option(min=1, help="Split the timed runs among this many fresh processes.")
    ] = 1,
    image: Annotated[
        Path | None, Option(help="The image to benchmark with. Default: a gradient of 896 by 672.")
    ] = None,
    model_name: Annotated[
        str | None, Option(help="What to call the model, in place of its Hub id or <model>.")
    ] = None,
    timeout: Annotated[
        int, Option(min=1, help="Seconds after which a process counts as hung.")
    ] = 3600,
    *,
    load_args: flags.FlagValues,
) -> None:
    """Write a shareable report on how a model runs on this machine.

    The report holds the results of the doctor, verify, compile and bench commands. User names, host
    names, secrets and private paths are removed.
    """
    from genloop.bench.job import BenchJob
    from genloop.bench.sweep import sampling_options
    from genloop.report.files import ReportFolder
    from genloop.report.parts import ReportRequest, ReportRunner
    from genloop.report.privacy import make_redactor
    from genloop.runtime.loading import LoadOptions
    from genloop_models.source.hub import HUB_ID

    if len(libraries or ()) > 1:
        raise ArgumentError("A report is of one library. `genloop bench` compares several.")
    if rounds > repetitions:
        raise ArgumentError(f"--rounds shares out the {repetitions} runs. Raise -r.")
    shapes = parse_shapes("1", prompts, lengths, None)
    LoadOptions(**load_args).checked()

    # Paths are made absolute, so that the redactor recognizes them in any message.
    def is_local(source: str) -> bool:
        return not HUB_ID.fullmatch(source) or os.path.lexists(source)

    model = _absolute(model) if is_local(model) else model
    extras = [name for name in ("adapter", "drafter") if name in load_args]
    load_args |= {name: _absolute(load_args[name]) for name in extras if is_local(load_args[name])}
    load_args |= {"ep_library": _absolute(libraries[0])} if libraries else {}
    image_file = _absolute(image) if image else None
    sources = [model, *(load_args[name] for name in extras)]
    settings = [value for name in flags.DICT_OPTIONS for value in load_args.get(name, {}).values()]
    paths = [value for value in settings if "/" in value or "\\" in value]
    paths += [image_file] if image_file else []
    paths += [str(Path(load_args["ep_library"]).parent)] if libraries else []
    redactor = partial(make_redactor, sources, paths, model_name)

    job = BenchJob(
        "genloop",
        model,
        load_args,
        repetitions=repetitions,
        warmup=warmup,
        options=sampling_options(top_k=50, top_p=1.0),
        image=image_file,
    )
    request = ReportRequest(job, model_name or model, shapes, rounds, timeout)
    folder = ReportFolder(output, redactor, {"model": request.model_label, "load": load_args})
    parts = ReportRunner(request, note, folder.write).run()
    write(format_table((name, part.status) for name, part in parts.items()))
    note(f"Wrote {folder.markdown.path} and {folder.json.path}.")
    raise Exit(1 if any(part.status == "failed" for part in parts.values()) else 0)


def _absolute(path: str | Path) -> str:
    return str(Path(path).expanduser().absolute())
