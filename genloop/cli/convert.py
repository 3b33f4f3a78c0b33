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


@flags.takes_model(
    text="A safetensors checkpoint, a model in GGUF or an adapter: its path or Hub id."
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
    """Convert a checkpoint to an ONNX package."""
    from genloop.progress import announce, progress_bar
    from genloop.runtime.loading import LoadOptions
    from genloop_models import convert as conversion
    from genloop_models.package.variants import PRECISIONS
    from genloop_models.source import hub
    from genloop_models.source.needs import download_gate
    from genloop_models.source.opening import open_with_adapter

    if precision not in (None, *PRECISIONS):
        raise ArgumentError(
            f"--precision must be one of {', '.join(PRECISIONS)}, not {precision!r}."
        )
    device = LoadOptions(provider).checked().target()
    target = device.provider.capabilities
    # The package may be for another machine, so check for disk space but not for memory.
    with hub.gated_by(
        download_gate(precision, target, device.total_bytes, output, announce, for_here=False)
    ):
        checkpoint, merged = open_with_adapter(model, adapter)
    chosen, reason = conversion.choose_precision(
        checkpoint, precision, target, device.total_bytes, merged
    )
    if reason:
        note(reason)
    with progress_bar("Converting", in_bytes=True) as report:
        conversion.convert(checkpoint, output, chosen, target, report, merged, device.total_bytes)
    if remark := conversion.note_on(output):
        note(remark)
    size = sum(path.stat().st_size for path in output.rglob("*") if path.is_file())
    tuned = f" with the adapter {merged.name}" if merged else ""
    note(f"Wrote {output}: {chosen} for {target.name}{tuned}, {format_bytes(size)}.")


@flags.takes_model()
@flags.load_flags("drafter", "prefill_chunk", "prefix_cache_bytes", "max_cache_bytes")
def compile_package(model: str, output: OutputFolder, loading: flags.Given) -> None:
    """Save a package in its provider's compiled form (EPContext), which loads faster."""
    from genloop.runtime.compiling import compile_to
    from genloop.runtime.loading import LoadOptions

    provider, before, after = compile_to(model, output, LoadOptions(**loading).checked())
    note(f"Wrote {output}. Load it with --provider {provider}.")
    print(f"Session creation: {before:.2f} s from the original, {after:.2f} s compiled.")
