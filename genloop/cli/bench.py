"""`genloop bench`: benchmark_e2e.py's flags and columns."""

import itertools
import platform
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import genloop
from genloop.cli import flags
from genloop.cli.terminal import note, table, write
from genloop_models.errors import ArgumentError

if TYPE_CHECKING:
    from genloop.bench.report import Row

_RATIOS = {
    "Token Generation Latency (ms)": "decode {:.2f} times as fast",
    "Time to First Token (ms)": "first token {:.2f} times as soon",
}


def _flag(short: str, name: str, text: str, **limits: Any) -> Any:
    """With benchmark_e2e.py's underscores, and with dashes like every other command."""
    spellings = dict.fromkeys([*short.split(), f"--{name}", f"--{name.replace('_', '-')}"])
    return Option(*spellings, help=text, **limits)


@flags.takes_model(spellings=("--model", "-i", "--input_folder", "--input-folder"))
@flags.load_flags("provider", "precision", "ep_library")
def bench(
    model: str,
    batches: Annotated[str, _flag("-b", "batch_sizes", "A comma list.")] = "1",
    prompts: Annotated[str, _flag("-l", "prompt_lengths", "A comma list.")] = "16",
    lengths: Annotated[str, _flag("-g", "generation_lengths", "A comma list.")] = "256",
    max_lengths: Annotated[
        str | None,
        _flag("-m", "max_lengths", "One, or one per -l and -g pair. -1 keeps the package's."),
    ] = None,
    repetitions: Annotated[int, _flag("-r", "repetitions", "Timed runs.", min=1)] = 10,
    warmup: Annotated[int, _flag("-w", "warmup", "Untimed runs, in each process.", min=0)] = 5,
    aggregation: Annotated[str, Option(help="mean or median.")] = "mean",
    top_k: Annotated[int, _flag("-k", "top_k", "1 is greedy.", min=0)] = 50,
    top_p: Annotated[float, _flag("-p", "top_p", "1 is off.", min=0, max=1)] = 1.0,
    output: Annotated[Path, _flag("-o", "output", "Writes NAME.csv and NAME.json.")] = Path(
        "genai_e2e"
    ),
    verbose: Annotated[bool, _flag("-v", "verbose", "Say what is being run.")] = False,
    print_output: Annotated[
        bool, _flag("-mo", "print_model_output", "Print the generated text.")
    ] = False,
    reuse_generator: Annotated[
        bool, _flag("", "reuse_generator", "The baseline rewinds between runs.")
    ] = False,
    print_memory: Annotated[
        str, _flag("-pm", "print_memory_usage", "Accepted; memory is always reported.")
    ] = "",
    model_name: Annotated[str | None, _flag("-mn", "model_name", "A label for the JSON.")] = None,
    precision: Annotated[
        str | None, _flag("-pr", "precision", "What to convert to; for a package, a label.")
    ] = None,
    random_tokens: Annotated[bool, _flag("", "use_random_tokens", "Random ids, not text.")] = False,
    prompt_set: Annotated[
        bool, _flag("", "use_prompt_set", "Accepted; text is the default.")
    ] = False,
    chat_template: Annotated[str, _flag("", "chat_template", "Text around {input}.")] = "{input}",
    provider: Annotated[
        str, _flag("-e --provider", "execution_provider", "A provider; follow_config is auto.")
    ] = "auto",
    ep_library: Annotated[
        str | None, _flag("-epl --ep-library", "ep_library_path", "A provider plugin.")
    ] = None,
    baseline: Annotated[
        str | None, Option(help="oga: run onnxruntime-genai beside genloop.")
    ] = None,
    speculate: Annotated[str | None, Option(help="ngram.")] = None,
    image: Annotated[str | None, Option(help="Put this image before the prompt.")] = None,
    profile: Annotated[
        bool, Option("--profile", help="Show where a decode step's time goes.")
    ] = False,
    *,
    loading: flags.Given,
) -> None:
    """Measure speed and memory, as onnxruntime-genai's benchmark_e2e.py does."""
    from dataclasses import replace

    from genloop.bench import report
    from genloop.bench.compare import compare
    from genloop.bench.job import Job

    stem = output.with_suffix("") if output.suffix in (".csv", ".json") else output
    for is_right, rule in (
        (aggregation in report.AGGREGATES, "--aggregation is mean or median"),
        (baseline in (None, "oga"), "--baseline can only be oga"),
        (not (baseline and image), "--baseline does not run images"),
        (chat_template.count("{input}") == 1, "--chat_template needs {input} once"),
        (output.absolute().parent.is_dir(), f"The folder for {output} does not exist"),
        (report.may_replace(stem), f"{stem}.csv or {stem}.json holds something else. Change -o"),
    ):
        if not is_right:
            raise ArgumentError(f"{rule}.")
    shapes = _shapes(batches, prompts, lengths, max_lengths)
    loading |= {
        "provider": "auto" if provider == "follow_config" else provider,
        "ep_library": ep_library,
    }
    graph, folder, device = _resolve(model, loading, precision)
    samples = top_k != 1 or 0 < top_p < 1
    options: dict[str, Any] = {
        "temperature": float(samples),
        "top_k": top_k,
        "top_p": top_p or 1.0,
        "seed": 0,
    }
    options |= {"repetition_penalty": 1.0, "speculate": speculate}
    common = Job(
        "genloop",
        graph,
        loading,
        repetitions=repetitions,
        warmup=warmup,
        options=options,
        random_tokens=random_tokens,
        chat_template=chat_template,
        reuse_generator=reuse_generator,
        image=image,
        profile=profile,
    )
    rows, profiles = [], []
    for batch, prompt, length, limit in shapes:
        job = replace(
            common,
            batch_size=batch,
            prompt_length=prompt,
            generation_length=length,
            max_length=limit,
        )
        jobs = [job, replace(job, runtime="oga", source=folder)] if baseline else [job]
        if verbose:
            note(f"Batch {batch}, prompt {prompt}, {length} new tokens, on {device}")
        for each, outcome in zip(jobs, compare(jobs), strict=True):
            rows.append(report.row(each, outcome, report.AGGREGATES[aggregation]))
            profiles += [outcome.profile] if outcome.profile else []
            if print_output:
                note(f"{each.runtime}: {outcome.text or outcome.tokens}")

    config = {
        "model_name": model_name or model,
        "precision": precision,
        "aggregation": aggregation,
    }
    metadata = {"device": device, "platform": platform.platform(), "genloop": genloop.__version__}
    report.write_csv(Path(f"{stem}.csv"), rows)
    runs = {"warmup_runs": warmup, "measured_runs": repetitions}
    report.write_json(Path(f"{stem}.json"), rows, config | runs | loading, metadata)
    _print(rows, profiles, bool(baseline))
    note(f"Measured on {device}, {loading['threads']} threads. Wrote {stem}.csv and {stem}.json.")


def _shapes(
    batches: str, prompts: str, lengths: str, limits: str | None
) -> list[tuple[int, int, int, int | None]]:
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
        (batch, prompt, length, None if limit < 0 else limit)
        for batch in numbers("-b", batches)
        for (prompt, length), limit in zip(pairs, most, strict=True)
    ]


def _resolve(source: str, loading: flags.Given, precision: str | None) -> tuple[str, str, str]:
    """Settle the provider, the threads and the very files, so that both runtimes get the same."""
    from dataclasses import replace

    import psutil

    from genloop.api.loading import LoadOptions, fetch_package
    from genloop_models.package.variants import GENAI_CONFIG
    from genloop_models.planning import compiled

    options = LoadOptions(**loading).checked()
    device = next(options.devices())
    is_package = Path(source).is_file() or Path(source, GENAI_CONFIG).exists()
    package = fetch_package(
        source, replace(options, precision=None if is_package else precision), device
    )
    loading["provider"] = device.provider.name
    loading.setdefault("threads", psutil.cpu_count(logical=False) or 1)
    graph = (
        package.folder
        if compiled.is_compiled(package.folder)
        else package.folder / package.graphs.decoder
    )
    return str(graph), str(package.folder), f"{device.provider.name} ({device.description})"


def _print(
    rows: "list[Row]", profiles: list[list[tuple[str, float, float]]], has_baseline: bool
) -> None:
    def cell(value: object) -> str:
        if isinstance(value, float):
            return f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"
        return "-" if value is None else f"{value:,}" if isinstance(value, int) else str(value)

    columns = [
        "Runtime",
        *(c for c in rows[0] if c != "Runtime" and any(r[c] is not None for r in rows)),
    ]
    write(
        table(([column, *(cell(row[column]) for row in rows)] for column in columns), right_from=1)
    )
    for ours, theirs in zip(rows[::2], rows[1::2], strict=True) if has_baseline else ():
        memory = f"peak_{'gpu' if ours['peak_gpu_memory (GiB)'] else 'cpu'}_memory (GiB)"
        ratios = [text.format(theirs[c] / ours[c]) for c, text in _RATIOS.items() if ours[c]]
        share = ours[memory] / theirs[memory]
        shape = f"batch {ours['Batch Size']}, prompt {ours['Prompt Length']}"
        write(f"\nAgainst OGA at {shape}: {', '.join(ratios)}, {share:.2f} of the memory.\n")
    for parts in profiles:
        total = sum(seconds for _, _, seconds in parts)
        lines = [
            (name, f"{calls:.0f}" if calls else "", f"{s * 1000:.3f}", f"{s / total:.1%}")
            for name, calls, s in parts
        ]
        write("\n" + table([("Per decode step", "Calls", "ms", "Share"), *lines], right_from=1))
