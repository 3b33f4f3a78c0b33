"""The command line. Commands import what they need when they run, so that help is instant."""

import io
import os
import sys
import warnings
from typing import Annotated, Any

import typer

import genloop
from genloop.cli import (
    batch,
    bench,
    chat,
    compare,
    convert,
    doctor,
    generate,
    inspect,
    report,
    serve,
    store,
    verify,
)
from genloop.cli.terminal import note

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
app.command()(generate.generate)
app.command()(chat.chat)
app.command()(serve.serve)
app.command()(batch.batch)
app.command("list")(store.list_models)
app.command()(store.pull)
app.command("rm")(store.remove)
app.command()(bench.bench)
app.command()(compare.compare)
app.command()(convert.convert)
app.command("compile")(convert.compile_package)
app.command()(inspect.inspect)
app.command()(verify.verify)
app.command()(doctor.doctor)
app.command()(report.report)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"genloop {genloop.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Text generation over ONNX decoders, on an in-place, window-bounded KV cache."""


def _show_warning(message: Warning | str, *details: Any, **more: Any) -> None:
    note(f"warning: {message}")


def main() -> None:
    for output in (sys.stdout, sys.stderr):
        if isinstance(output, io.TextIOWrapper):
            # Windows would write a pipe in a code page that lacks most characters.
            output.reconfigure(encoding=None if output.isatty() else "utf-8", errors="replace")
    warnings.showwarning = _show_warning
    try:
        app(prog_name="genloop")
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (genloop.GenloopError, OSError) as error:
        note(f"error: {error}")
        sys.exit(1)
