"""`genloop serve`: an OpenAI-compatible server."""

from typing import Annotated

from typer import Option

from genloop import DEFAULT_MODEL, GenloopError
from genloop.cli import flags
from genloop.cli.terminal import note
from genloop.server.settings import Settings


@flags.takes_model(DEFAULT_MODEL)
@flags.load_flags()
def serve(
    model: str,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    api_key: Annotated[
        str | None, Option(envvar="GENLOOP_API_KEY", help="Require this bearer token.")
    ] = None,
    name: Annotated[str | None, Option(help="The model's name in replies.")] = None,
    max_batch: Annotated[
        int, Option(min=1, help="Answers in progress at once.")
    ] = Settings.max_batch,
    max_queue: Annotated[
        int, Option(min=0, help="Requests that may wait besides.")
    ] = Settings.max_queue,
    max_body_bytes: Annotated[
        int, Option(min=1, help="The largest request.")
    ] = Settings.max_body_bytes,
    max_prompt_tokens: Annotated[
        int | None, Option(min=1, help="Default: the model's context.")
    ] = None,
    speculate: Annotated[str | None, Option(help=flags.SPECULATE_HELP)] = None,
    *,
    loading: flags.Given,
) -> None:
    """Serve a model with OpenAI's API."""
    import socket
    from pathlib import Path

    try:
        import uvicorn

        from genloop.server.app import make_app
    except ImportError as cause:
        raise GenloopError(
            f"The server needs {cause.name}. Install genloop's `server` extra: in its "
            'clone, pip install ".[server]".'
        ) from None
    try:
        # Before the model loads, so that a port in use is known at once.
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as cause:
        raise GenloopError(
            f"Cannot listen on {host}:{port}: {cause.strerror}. Try another --port."
        ) from None
    # Connections inherit this. Without it, each small write waits 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with listener, flags.open_model(model, loading) as loaded:
        draft = flags.with_draft_model(
            flags.read_options({"speculate": speculate} if speculate else {}), loading
        )
        name = name or (Path(model).absolute().name if Path(model).exists() else model)
        settings = Settings(
            name, api_key, max_batch, max_queue, max_body_bytes, max_prompt_tokens, draft
        )
        loaded._runtime.options(draft)
        if not api_key and host not in ("127.0.0.1", "localhost", "::1"):
            note(f"warning: anyone who can reach {host} can use this server. Consider --api-key.")
        config = uvicorn.Config(make_app(loaded, settings), log_level="warning")
        address = f"[{host}]" if ":" in host else host
        note(f"Serving {name} at http://{address}:{listener.getsockname()[1]}/v1")
        uvicorn.Server(config).run([listener])
