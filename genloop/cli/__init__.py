"""The `genloop` command line.

Each command defers its heavy imports, so that --help starts quickly.
"""

import functools
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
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
from genloop.cli.terminal import note, redirect_to_devnull, set_up_outputs

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _expand_user_paths(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap a command so that a leading `~` in its path arguments is expanded.

    Shells on Windows do not expand `~` themselves.
    """

    def expanded(value: object) -> object:
        return (
            value.expanduser() if isinstance(value, Path) and value.parts[:1] == ("~",) else value
        )

    @functools.wraps(command)
    def run(**arguments: object) -> None:
        command(**{name: expanded(value) for name, value in arguments.items()})

    return run


_COMMANDS: dict[str, Callable[..., None]] = {
    "generate": generate.generate,
    "chat": chat.chat,
    "serve": serve.serve,
    "batch": batch.batch,
    "list": store.list_models,
    "pull": store.pull,
    "rm": store.remove,
    "bench": bench.bench,
    "compare": compare.compare,
    "convert": convert.convert,
    "compile": convert.compile_package,
    "inspect": inspect.inspect,
    "verify": verify.verify,
    "doctor": doctor.doctor,
    "report": report.report,
}
for _name, _command in _COMMANDS.items():
    app.command(_name)(_expand_user_paths(_command))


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
    """Run language models on ONNX Runtime: generate text, chat, serve and benchmark."""


def _show_warning(message: Warning | str, *details: Any, **more: Any) -> None:
    note(f"warning: {message}")


def main() -> None:
    """Run the command line.

    A GenloopError or an OSError is printed without a traceback, and the exit status is then 1.
    """
    outputs = set_up_outputs()
    warnings.showwarning = _show_warning
    try:
        try:
            # On Windows, Typer would expand wildcards and variables in every argument, prompts too.
            app(prog_name="genloop", windows_expand_args=False)
        finally:
            for output in outputs:  # A closed pipe then raises here, not as Python exits.
                output.flush()
    except BrokenPipeError:
        redirect_to_devnull(outputs)
        sys.exit(1)
    except (genloop.GenloopError, OSError) as error:
        note(f"error: {error}")
        sys.exit(1)
