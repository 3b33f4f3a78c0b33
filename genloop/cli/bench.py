"""`genloop bench`: measures the speed and memory use of one or more configurations.

The command accepts the flags of onnxruntime-genai's benchmark_e2e.py.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

from genloop.cli import compare, flags
from genloop.cli.arms import ArmOverrides, parse_arms
from genloop.cli.terminal import format_table, note, write
from genloop_models.errors import ArgumentError

if TYPE_CHECKING:
    from genloop.bench.job import BenchJob
    from genloop.bench.records import Record
    from genloop.bench.sweep import Arm, PreparedArm, RowShape

_OGA = "onnxruntime-genai"
# Upper limits on the default of --rounds.
_ROUNDS_FOR_ONE_ARM, _ROUNDS_FOR_SEVERAL, _ROUNDS_IF_RESIDENT = 5, 30, 8


def _option(aliases: str, name: str, help_text: str, **more: Any) -> Any:
    """Declare a Typer option under two spellings, such as --batch_sizes and --batch-sizes.

    `name` has underscores, as in onnxruntime-genai's benchmark_e2e.py. `aliases` holds any other
    spellings, separated by spaces.
    """
    spellings = dict.fromkeys([*aliases.split(), f"--{name}", f"--{name.replace('_', '-')}"])
    return Option(*spellings, help=help_text, **more)


@flags.add_model_argument(flag_names=("--model", "-i", "--input_folder", "--input-folder"))
@flags.add_load_flags("provider", "precision", "ep_library")
def bench(
    model: str,
    batches: Annotated[
        str, _option("-b", "batch_sizes", "Batch sizes, with commas between.")
    ] = "1",
    prompts: Annotated[
        str, _option("-l", "prompt_lengths", "Prompt lengths in tokens, with commas between.")
    ] = "16",
    lengths: Annotated[
        str, _option("-g", "generation_lengths", "Answer lengths in tokens, with commas between.")
    ] = "256",
    max_lengths: Annotated[
        str | None,
        _option(
            "-m",
            "max_lengths",
            "onnxruntime-genai's max_length: one value, or one for each pair of -l and -g. "
            "-1 keeps the package's. Default: the pair's sum.",
        ),
    ] = None,
    repetitions: Annotated[
        int, _option("-r", "repetitions", "Timed runs of each arm.", min=1)
    ] = 10,
    warmup: Annotated[
        int, _option("-w", "warmup", "Untimed runs at the start of each process.", min=0)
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
        int, _option("-k", "top_k", "Sample from this many tokens. 1 is greedy.", min=0)
    ] = 50,
    top_p: Annotated[
        float, _option("-p", "top_p", "Sample from this much probability. 1 is off.", min=0, max=1)
    ] = 1.0,
    output: Annotated[
        Path, _option("-o", "output", "Write the results to this path plus .csv and .json.")
    ] = Path("genai_e2e"),
    verbose: Annotated[
        bool, _option("-v", "verbose", "Ignored: progress is always shown.")
    ] = False,
    print_output: Annotated[
        bool, _option("-mo", "print_model_output", "Print the generated text.")
    ] = False,
    reuse_generator: Annotated[
        bool, _option("", "reuse_generator", "Have the baseline rewind one generator between runs.")
    ] = False,
    print_memory: Annotated[
        str, _option("-pm", "print_memory_usage", "Ignored: memory is always reported.")
    ] = "",
    model_name: Annotated[
        str | None, _option("-mn", "model_name", "The model's name in the JSON results.")
    ] = None,
    precision: Annotated[
        str | None,
        _option("-pr", "precision", "The precision to convert to. For a package, only a label."),
    ] = None,
    random_tokens: Annotated[
        bool, _option("", "use_random_tokens", "Prompt with random token ids, not text.")
    ] = False,
    prompt_set: Annotated[
        bool, _option("", "use_prompt_set", "Ignored: prompts are text by default.")
    ] = False,
    chat_template: Annotated[
        str,
        _option("", "chat_template", "Text to put around the prompt, which {input} stands for."),
    ] = "{input}",
    provider: Annotated[
        str,
        _option(
            "-e --provider",
            "execution_provider",
            "The execution provider. follow_config means auto.",
        ),
    ] = "auto",
    libraries: Annotated[
        list[str] | None,
        _option(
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
    load_args: flags.FlagValues,
) -> None:
    """Measure the speed and memory use of one or more configurations.

    The flags and the result columns match those of onnxruntime-genai's benchmark_e2e.py.
    """
    from genloop.bench import columns, records
    from genloop.bench import plot as plotting
    from genloop.bench.job import BenchJob
    from genloop.bench.sweep import Sweep, make_oga_baseline, sampling_options
    from genloop.processes.calls import WorkerProcesses
    from genloop.providers.wheels import version_of

    stem = output.with_suffix("") if output.suffix in (".csv", ".json") else output
    changes = parse_arms(arm_specs or (), libraries or ())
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
        (records.can_overwrite(stem), f"{stem}.csv or {stem}.json holds something else. Change -o"),
    ):
        if not is_right:
            raise ArgumentError(f"{rule}.")
    shapes = parse_shapes(batches, prompts, lengths, max_lengths)
    if plot:
        plotting.check_can_plot(plot)

    common = BenchJob(
        "genloop",
        model,
        load_args | {"provider": "auto" if provider == "follow_config" else provider},
        repetitions=repetitions,
        warmup=warmup,
        options=sampling_options(top_k, top_p) | flags.parse_options({"speculate": speculate}),
        random_tokens=random_tokens,
        chat_template=chat_template,
        reuse_generator=reuse_generator,
        image=image,
    )
    arms = [_build_arm(each, common, model_name, precision) for each in changes]
    workers = WorkerProcesses(on_log=note)
    ready = _load_arms(arms, workers.shown_warnings)
    ready += [make_oga_baseline(ready[0])] if baseline else []
    most_rounds = _ROUNDS_FOR_SEVERAL if len(ready) > 1 else _ROUNDS_FOR_ONE_ARM
    rounds = rounds or min(repetitions, _ROUNDS_IF_RESIDENT if resident else most_rounds)
    sweep = Sweep(
        ready, shapes, rounds, aggregation, workers, note, profile, print_output, resident
    )

    results: list[Record] = []
    files = records.ResultFiles(stem)
    for row in sweep.run():
        results += row
        files.write(results)
    _print_results(results, files.json.path, has_several_arms=len(ready) > 1)
    drawn = f"{plotting.draw(plot, results)}, " if plot else ""
    note(f"Wrote {drawn}{files.csv.path} and {files.json.path}.")
    if failed := sum(bool(record["error"]) for record in results):
        note(f"error: {failed} of {len(results)} measurements failed. The files say why.")
        raise Exit(1)


def parse_shapes(
    batch_sizes: str, prompt_lengths: str, generation_lengths: str, max_lengths: str | None
) -> list["RowShape"]:
    """Return every combination of batch size, prompt length and generation length to benchmark.

    Each argument is a comma-separated list from the command line. `max_lengths` holds limits on the
    total sequence length. Only the onnxruntime-genai baseline applies those limits.
    """
    from genloop.bench.sweep import RowShape

    def numbers(flag: str, text: str, sentinel: int = 1) -> list[int]:
        try:
            values = [int(part) for part in text.split(",")]
        except ValueError:
            values = [0]
        if any(value < 1 and value != sentinel for value in values):
            raise ArgumentError(
                f"{flag} takes positive whole numbers with commas between, not {text!r}."
            )
        return values

    pairs = list(product(numbers("-l", prompt_lengths), numbers("-g", generation_lengths)))
    # -m adds no combinations: it gives one value for all pairs, or a value for each pair in order.
    most = numbers("-m", max_lengths, sentinel=-1) if max_lengths else [sum(pair) for pair in pairs]
    most = most * len(pairs) if len(most) == 1 else most
    if len(most) != len(pairs) or any(0 < m < sum(p) for m, p in zip(most, pairs, strict=True)):
        raise ArgumentError(
            f"-m takes one length, or one for each of the {len(pairs)} pairs of -l and -g, "
            "of at least their sum."
        )
    return [
        RowShape(batch, prompt, length, None if limit < 0 else limit)
        for batch in numbers("-b", batch_sizes)
        for (prompt, length), limit in zip(pairs, most, strict=True)
    ]


def _build_arm(
    overrides: ArmOverrides, base_job: "BenchJob", model_label: str | None, precision: str | None
) -> "Arm":
    """Build one benchmark configuration by applying `overrides` to the shared `base_job`.

    A model that needs converting is converted to `precision`. For a model that is already ONNX,
    `precision` is only a label in the results.
    """
    from genloop.bench.sweep import Arm
    from genloop_models.package.variants import GENAI_CONFIG

    source = overrides.model or base_job.source
    load = base_job.load | overrides.load_args
    for name in flags.DICT_OPTIONS:
        if name in base_job.load and name in overrides.load_args:
            load[name] = base_job.load[name] | overrides.load_args[name]
    # As in benchmark_e2e.py, -pr is only a label for a package, which has its precision already.
    is_package = source.endswith(".onnx") or Path(source, GENAI_CONFIG).exists()
    if precision and not is_package:
        load.setdefault("precision", precision)
    options = base_job.options | overrides.options
    job = replace(base_job, source=source, load=load, options=options)
    return Arm(
        overrides.name,
        replace(job, environment=overrides.environment),
        model_label=overrides.model or model_label or source,
        precision_label=load.get("precision", precision),
    )


def _load_arms(arms: Sequence["Arm"], shown_warnings: set[str]) -> list["PreparedArm"]:
    """Test-load each benchmark configuration's model, and print its device and precision.

    Return the configurations with their providers and model files resolved. No model stays loaded.
    Warnings that are already in `shown_warnings` are not printed again.
    """
    from genloop.bench.sweep import prepare_arm
    from genloop.processes.calls import WorkerError, WorkerProcesses

    for arm in arms:  # Check every library first, since a load can take minutes.
        if (library := arm.job.load.get("ep_library")) and not Path(library).is_file():
            raise ArgumentError(f"The provider library {library} does not exist.")
    ready = []
    for arm in arms:
        note(f"Loading {arm.name if len(arms) > 1 else arm.job.source}")
        try:
            # With no `on_log`, the worker shows the progress of a download or a conversion.
            ready.append(prepare_arm(arm, WorkerProcesses(shown_warnings=shown_warnings)))
        except WorkerError as failure:
            which = f"The arm {arm.name}" if len(arms) > 1 else "The model"
            raise WorkerError(f"{which} did not load. {failure}") from None
        identity = ready[-1].resolved.identity
        digest = identity["library_sha256"]
        library = f", library SHA-256 {digest[:12]}" if digest else ""
        cache = " with an int8 cache" if identity["int8_cache"] else ""
        note(f"  On {identity['device']}, in {identity['precision']}{cache}{library}")
    return ready


def _print_results(results: Sequence["Record"], json_path: Path, has_several_arms: bool) -> None:
    from genloop.bench import tables
    from genloop.bench.comparison import LoadedResults, compare_arms

    parts = [format_table(tables.result_rows(results), right_align_from=1)]
    for record in results:
        if record["profile"]:
            length = record["metrics"]["prompt_length"]
            heading = format_table([[f"{record['config']['arm']}, after {length:,} prompt tokens"]])
            rows = tables.profile_rows(record["profile"])
            parts.append(heading + format_table(rows, right_align_from=1))
    if lines := tables.oga_comparison_lines(results):
        parts.append("".join(f"{line}\n" for line in lines))
    if has_several_arms:
        loaded = LoadedResults(str(json_path), results)
        parts.append(compare.as_text(compare_arms(loaded, compare.DEFAULT_MAX_REGRESSION)))
    write("\n".join(parts))
