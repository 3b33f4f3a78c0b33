"""`genloop convert` and `genloop compile`, the commands that write ONNX packages."""

from pathlib import Path
from typing import Annotated

import typer

from genloop.cli import flags
from genloop.cli.terminal import note
from genloop_models.errors import ArgumentError, format_bytes

OutputFolder = Annotated[
    Path, typer.Option("--output", "-o", help="The folder to write, which must be new or empty.")
]


@flags.add_model_argument(
    help_text="A safetensors checkpoint, a model in GGUF or an adapter: its path or Hub id."
)
def convert(
    model: str,
    output: OutputFolder,
    precision: Annotated[
        str | None,
        typer.Option(
            "--precision", "-p", help="fp32, fp16, bf16, int8 or int4. Default: the best that fits."
        ),
    ] = None,
    provider: Annotated[
        str, typer.Option(help="The provider to convert for, which need not be on this machine.")
    ] = "auto",
    adapter: Annotated[str | None, typer.Option(help=flags.help_for("adapter"))] = None,
) -> None:
    """Convert a checkpoint to a folder of ONNX files."""
    from genloop.progress import print_notice, progress_bar
    from genloop.runtime.loading import LoadOptions
    from genloop_models import convert as conversion
    from genloop_models.package.variants import PRECISIONS
    from genloop_models.source import hub
    from genloop_models.source.needs import download_gate
    from genloop_models.source.opening import open_checkpoint_and_adapter

    if precision not in (None, *PRECISIONS):
        raise ArgumentError(
            f"--precision must be one of {', '.join(PRECISIONS)}, not {precision!r}."
        )
    device = LoadOptions(provider).checked().planning_device()
    capabilities, memory = device.provider.capabilities, device.total_bytes
    # The package may be for another machine, so check for disk space but not for memory.
    gate = download_gate(precision, capabilities, memory, output, print_notice, runs_locally=False)
    with hub.use_download_gate(gate):
        checkpoint, lora = open_checkpoint_and_adapter(model, adapter)
    chosen, reason = conversion.choose_precision(checkpoint, precision, capabilities, memory, lora)
    if reason:
        note(reason)
    with progress_bar("Converting", in_bytes=True) as report:
        conversion.convert(checkpoint, output, chosen, capabilities, report, lora, memory)
    if remark := conversion.conversion_note(output):
        note(remark)
    size = sum(path.stat().st_size for path in output.rglob("*") if path.is_file())
    tuned = f" with the adapter {lora.name}" if lora else ""
    note(f"Wrote {output}: {chosen} for {capabilities.name}{tuned}, {format_bytes(size)}.")


@flags.add_model_argument()
@flags.add_load_flags("drafter", "prefill_chunk", "prefix_cache_bytes", "max_cache_bytes")
def compile_package(model: str, output: OutputFolder, load_args: flags.FlagValues) -> None:
    """Compile a model for its execution provider, so that it loads faster.

    The output is an ONNX package in onnxruntime's EPContext format.
    """
    from genloop.runtime.compiling import compile_model
    from genloop.runtime.loading import LoadOptions

    provider, before, after = compile_model(model, output, LoadOptions(**load_args).checked())
    note(f"Wrote {output}. Load it with --provider {provider}.")
    print(f"Session creation: {before:.2f} s from the original, {after:.2f} s compiled.")
