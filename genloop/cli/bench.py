"""`genloop bench`: measures the speed and memory use of one or more configurations.

The command accepts the flags of onnxruntime-genai's benchmark_e2e.py.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

from genloop.cli import compare, flags
from genloop.cli.arms import ArmChanges, read_arms
from genloop.cli.terminal import note, table, write
from genloop_models.errors import ArgumentError

if TYPE_CHECKING:
    from genloop.bench.job import BenchJob
    from genloop.bench.records import Record
    from genloop.bench.sweep import Arm, ReadyArm, RowShape

_OGA = "onnxruntime-genai"
# Upper limits on the default of --rounds.
_ROUNDS_FOR_ONE_ARM, _ROUNDS_FOR_SEVERAL, _ROUNDS_IF_RESIDENT = 5, 30, 8


def _flag(short: str, name: str, text: str, **more: Any) -> Any:
    """Declare a Typer option under two spellings, such as --batch_sizes and --batch-sizes.

    `name` has underscores, as in onnxruntime-genai's benchmark_e2e.py. `short` holds any other
    spellings, separated by spaces. `text` is the help text.
    """
    spellings = dict.fromkeys([*short.split(), f"--{name}", f"--{name.replace('_', '-')}"])
    return Option(*spellings, help=text, **more)


@flags.takes_model(spellings=("--model", "-i", "--input_folder", "--input-folder"))
@flags.load_flags("provider", "precision", "ep_library")
def bench(
    model: str,
    batches: Annotated[str, _flag("-b", "batch_sizes", "Batch sizes, with commas between.")] = "1",
    prompts: Annotated[
        str, _flag("-l", "prompt_lengths", "Prompt lengths in tokens, with commas between.")
    ] = "16",
    lengths: Annotated[
        str, _flag("-g", "generation_lengths", "Answer lengths in tokens, with commas between.")
    ] = "256",
    max_lengths: Annotated[
        str | None,
        _flag(
            "-m",
            "max_lengths",
            "onnxruntime-genai's max_length: one value, or one for each pair of -l and -g. "
            "-1 keeps the package's. Default: the pair's sum.",
        ),
    ] = None,
    repetitions: Annotated[int, _flag("-r", "repetitions", "Timed runs of each arm.", min=1)] = 10,
    warmup: Annotated[
        int, _flag("-w", "warmup", "Untimed runs at the start of each process.", min=0)
    ] = 5,
    rounds: Annotated[
        int | None,
        Option(
            min=1,
            help="Split each arm's timed runs among this many fresh processes. Default: one for "
            f"each run, up to {_ROUNDS_FOR_SEVERAL} ({_ROUNDS_FOR_ONE_ARM} for a single arm).",
        ),
    ] = None,
    resident: Annotated[
        bool,
        Option(
            "--resident",
            help="Keep all arms loaded at once, and alternate them run by run. This cancels much "
            f"more noise, but needs memory for all. Rounds default to {_ROUNDS_IF_RESIDENT}.",
        ),
    ] = False,
    aggregation: Annotated[str, Option(help="How to combine the runs: mean or median.")] = "mean",
    top_k: Annotated[
        int, _flag("-k", "top_k", "Sample from this many tokens. 1 is greedy.", min=0)
    ] = 50,
    top_p: Annotated[
        float, _flag("-p", "top_p", "Sample from this much probability. 1 is off.", min=0, max=1)
    ] = 1.0,
    output: Annotated[
        Path, _flag("-o", "output", "Write the results to this path plus .csv and .json.")
    ] = Path("genai_e2e"),
    verbose: Annotated[bool, _flag("-v", "verbose", "Ignored: progress is always shown.")] = False,
    print_output: Annotated[
        bool, _flag("-mo", "print_model_output", "Print the generated text.")
    ] = False,
    reuse_generator: Annotated[
        bool, _flag("", "reuse_generator", "Have the baseline rewind one generator between runs.")
    ] = False,
    print_memory: Annotated[
        str, _flag("-pm", "print_memory_usage", "Ignored: memory is always reported.")
    ] = "",
    model_name: Annotated[
        str | None, _flag("-mn", "model_name", "The model's name in the JSON results.")
    ] = None,
    precision: Annotated[
        str | None,
        _flag("-pr", "precision", "The precision to convert to. For a package, only a label."),
    ] = None,
    random_tokens: Annotated[
        bool, _flag("", "use_random_tokens", "Prompt with random token ids, not text.")
    ] = False,
    prompt_set: Annotated[
        bool, _flag("", "use_prompt_set", "Ignored: prompts are text by default.")
    ] = False,
    chat_template: Annotated[
        str, _flag("", "chat_template", "Text to put around the prompt, which {input} stands for.")
    ] = "{input}",
    provider: Annotated[
        str,
        _flag(
            "-e --provider",
            "execution_provider",
            "The execution provider. follow_config means auto.",
        ),
    ] = "auto",
    libraries: Annotated[
        list[str] | None,
        _flag(
            "-epl --ep-library",
            "ep_library_path",
            "A provider plugin. Repeat it to compare builds.",
            metavar="PATH",
        ),
    ] = None,
    arm_specs: Annotated[
        list[str] | None,
        Option(
            "--arm",
            metavar="NAME:KEY=VALUE,...",
            help="A setup to measure, called an arm. Repeat it to compare others with the first. "
            "A key is model, a load argument, a generation option, provider_options.KEY, "
            "session_options.KEY or env.NAME.",
        ),
    ] = None,
    baseline: Annotated[
        str | None, Option(help="Give oga to measure onnxruntime-genai too.")
    ] = None,
    speculate: Annotated[str | None, Option(help=flags.help_for("speculate"))] = None,
    image: Annotated[str | None, Option(help="Put this image before the prompt.")] = None,
    profile: Annotated[
        bool, Option("--profile", help="Show where a decode step's time goes.")
    ] = False,
    plot: Annotated[
        Path | None, Option(help="Draw the sweep into this .png, .svg or .pdf file.")
    ] = None,
    *,
    loading: flags.Given,
) -> None:
    """Measure the speed and memory use of one or more configurations.

    The flags and the result columns match those of onnxruntime-genai's benchmark_e2e.py.
    """
    from genloop.bench import columns, records
    from genloop.bench import plot as plotting
    from genloop.bench.job import BenchJob
    from genloop.bench.sweep import Sweep, oga_beside, sampling_options
    from genloop.processes.calls import WorkerProcesses
    from genloop.providers.wheels import version_of

    stem = output.with_suffix("") if output.suffix in (".csv", ".json") else output
    changes = read_arms(arm_specs or (), libraries or ())
    names = [arm.name for arm in changes] + ["oga"] * bool(baseline)
    for is_right, rule in (
        (aggregation in columns.AGGREGATES, "--aggregation is mean or median"),
        (baseline in (None, "oga"), "--baseline can only be oga"),
        (not (baseline and image), "--baseline does not run images"),
        (not (baseline and resident), "--baseline does not run with --resident"),
        (not baseline or version_of(_OGA), f"--baseline oga needs `pip install {_OGA}`"),
        (len(set(names)) == len(names), f"Each arm needs a name of its own: {', '.join(names)}"),
        ((rounds or 1) <= repetitions, f"--rounds shares out the {repetitions} runs. Raise -r"),
        (chat_template.count("{input}") == 1, "--chat_template needs {input} once"),
        (output.absolute().parent.is_dir(), f"The folder for {output} does not exist"),
        (records.may_replace(stem), f"{stem}.csv or {stem}.json holds something else. Change -o"),
    ):
        if not is_right:
            raise ArgumentError(f"{rule}.")
    shapes = read_shapes(batches, prompts, lengths, max_lengths)
    if plot:
        plotting.check(plot)

    common = BenchJob(
        "genloop",
        model,
        loading | {"provider": "auto" if provider == "follow_config" else provider},
        repetitions=repetitions,
        warmup=warmup,
        options=sampling_options(top_k, top_p) | flags.read_options({"speculate": speculate}),
        random_tokens=random_tokens,
        chat_template=chat_template,
        reuse_generator=reuse_generator,
        image=image,
    )
    arms = [_arm(each, common, model_name, precision) for each in changes]
    workers = WorkerProcesses(on_log=note)
    ready = _make_ready(arms, workers.warned)
    ready += [oga_beside(ready[0])] if baseline else []
    most_rounds = _ROUNDS_FOR_SEVERAL if len(ready) > 1 else _ROUNDS_FOR_ONE_ARM
    rounds = rounds or min(repetitions, _ROUNDS_IF_RESIDENT if resident else most_rounds)
    sweep = Sweep(
        ready, shapes, rounds, aggregation, workers, note, profile, print_output, resident
    )

    results: list[Record] = []
    files = records.ResultFiles(stem)
    for row in sweep.rows():
        results += row
        files.write(results)
    _print(results, files.json.path, has_several_arms=len(ready) > 1)
    drawn = f"{plotting.draw(plot, results)}, " if plot else ""
    note(f"Wrote {drawn}{files.csv.path} and {files.json.path}.")
    if failed := sum(bool(record["error"]) for record in results):
        note(f"error: {failed} of {len(results)} measurements failed. The files say why.")
        raise Exit(1)


def read_shapes(batches: str, prompts: str, lengths: str, limits: str | None) -> list["RowShape"]:
    """Return every combination of batch size, prompt length and generation length to benchmark.

    Each argument is a comma-separated list from the command line: batch sizes (-b), prompt lengths
    (-l), generation lengths (-g) and onnxruntime-genai's `max_length` values (-m).
    """
    from genloop.bench.sweep import RowShape

    def numbers(flag: str, text: str, also: int = 1) -> list[int]:
        try:
            values = [int(part) for part in text.split(",")]
        except ValueError:
            values = [0]
        if any(value < 1 and value != also for value in values):
            raise ArgumentError(
                f"{flag} takes positive whole numbers with commas between, not {text!r}."
            )
        return values

    pairs = list(itertools.product(numbers("-l", prompts), numbers("-g", lengths)))
    most = numbers("-m", limits, also=-1) if limits else [sum(pair) for pair in pairs]
    most = most * len(pairs) if len(most) == 1 else most
    if len(most) != len(pairs) or any(
        0 < m < sum(pair) for m, pair in zip(most, pairs, strict=True)
    ):
        raise ArgumentError(
            f"-m takes one length, or one for each of the {len(pairs)} pairs of -l and -g, "
            "of at least their sum."
        )
    return [
        RowShape(batch, prompt, length, None if limit < 0 else limit)
        for batch in numbers("-b", batches)
        for (prompt, length), limit in zip(pairs, most, strict=True)
    ]


def _arm(
    changes: ArmChanges, common: "BenchJob", label: str | None, precision: str | None
) -> "Arm":
    """Build one benchmark configuration by applying `changes` to the shared settings in `common`.

    `label` is the model's name in the results. `precision` is the precision to convert to. If the
    model is already an ONNX package, `precision` is only recorded in the results.
    """
    from genloop.bench.sweep import Arm
    from genloop_models.package.variants import GENAI_CONFIG

    source = changes.model or common.source
    load = common.load | changes.load
    for name in flags.KEYED:
        if name in common.load and name in changes.load:
            load[name] = common.load[name] | changes.load[name]
    # As in benchmark_e2e.py, -pr is only a label for a package, which has its precision already.
    is_package = Path(source).is_file() or Path(source, GENAI_CONFIG).exists()
    if precision and not is_package:
        load.setdefault("precision", precision)
    options = common.options | changes.options
    job = replace(common, source=source, load=load, options=options)
    return Arm(
        changes.name,
        replace(job, environment=changes.environment),
        model_label=changes.model or label or source,
        precision_label=load.get("precision", precision),
    )


def _make_ready(arms: Sequence["Arm"], warned: set[str]) -> list["ReadyArm"]:
    """Load the model of each benchmark configuration once, in a worker process.

    The device and precision are printed after each load. `warned` holds the warnings that were
    already shown, so that none is repeated.
    """
    from genloop.bench.sweep import make_ready
    from genloop.processes.calls import WorkerError, WorkerProcesses

    for arm in arms:  # Check every library first, since a load can take minutes.
        if (library := arm.job.load.get("ep_library")) and not Path(library).is_file():
            raise ArgumentError(f"The provider library {library} does not exist.")
    ready = []
    for arm in arms:
        note(f"Loading {arm.name if len(arms) > 1 else arm.job.source}")
        try:
            # With no `on_log`, the worker shows the progress of a download or a conversion.
            ready.append(make_ready(arm, WorkerProcesses(warned=warned)))
        except WorkerError as failure:
            which = f"The arm {arm.name}" if len(arms) > 1 else "The model"
            raise WorkerError(f"{which} did not load. {failure}") from None
        identity = ready[-1].setup.identity
        digest = identity["library_sha256"]
        library = f", library SHA-256 {digest[:12]}" if digest else ""
        cache = " with an int8 cache" if identity["int8_cache"] else ""
        note(f"  On {identity['device']}, in {identity['precision']}{cache}{library}")
    return ready


def _print(results: Sequence["Record"], json_path: Path, has_several_arms: bool) -> None:
    from genloop.bench import tables
    from genloop.bench.comparison import Results, compare_arms

    parts = [table(tables.result_rows(results), right_from=1)]
    for record in results:
        if record["profile"]:
            length = record["metrics"]["prompt_length"]
            heading = table([[f"{record['config']['arm']}, after {length:,} prompt tokens"]])
            parts.append(heading + table(tables.profile_rows(record["profile"]), right_from=1))
    if lines := tables.against_oga(results):
        parts.append("".join(f"{line}\n" for line in lines))
    if has_several_arms:
        comparison = compare_arms(Results(str(json_path), results), compare.DEFAULT_LIMIT)
        parts.append(compare.as_text(comparison))
    write("\n".join(parts))
