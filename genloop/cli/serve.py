"""`genloop serve`: starts an HTTP server for OpenAI's and Anthropic's clients."""

from typing import Annotated

from typer import Option

from genloop import DEFAULT_MODEL, GenloopError
from genloop.cli import flags
from genloop.cli.terminal import note
from genloop.server.settings import ServerSettings


@flags.add_model_argument(DEFAULT_MODEL)
@flags.add_load_flags()
def serve(
    model: str,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="The port. 0 takes any free one.")] = 8000,
    api_key: Annotated[
        str | None,
        Option(envvar="GENLOOP_API_KEY", help="Require this key, as a bearer token or x-api-key."),
    ] = None,
    name: Annotated[str | None, Option(help="The model's name in replies.")] = None,
    max_batch: Annotated[
        int, Option(min=1, help="The most answers to generate at once.")
    ] = ServerSettings.max_batch,
    max_queue: Annotated[
        int, Option(min=0, help="The most requests that may wait for a free slot.")
    ] = ServerSettings.max_queue,
    max_body_bytes: Annotated[
        int, Option(min=1, help="The largest request body to accept.")
    ] = ServerSettings.max_body_bytes,
    max_prompt_tokens: Annotated[
        int | None,
        Option(min=1, help="The longest prompt to accept. Default: the model's context."),
    ] = None,
    timeout: Annotated[
        float | None, Option(min=0, help="End an answer after this many seconds.")
    ] = None,
    body_timeout: Annotated[
        float, Option(min=0.001, max=1e9, help="Seconds to wait for each 64 KiB of a request.")
    ] = ServerSettings.body_timeout,
    shutdown_timeout: Annotated[
        float, Option(min=0, max=1e9, help="Seconds that answers get to finish after SIGTERM.")
    ] = ServerSettings.shutdown_timeout,
    allow_origin: Annotated[
        list[str] | None,
        Option(help="Let web pages from this origin, or *, use the server. May be repeated."),
    ] = None,
    allow_host: Annotated[
        list[str] | None,
        Option(help="On a loopback address, also accept this Host header, or *. May be repeated."),
    ] = None,
    speculate: Annotated[str | None, Option(help=flags.help_for("speculate"))] = None,
    *,
    load_args: flags.FlagValues,
) -> None:
    """Serve a model with OpenAI's and Anthropic's APIs."""
    import ipaddress
    import socket
    from pathlib import Path

    from genloop.frontend import ModelHandle

    try:
        from genloop.server.running import Server
        from genloop.server.sites import normalise_origin
    except ImportError as cause:
        raise GenloopError(
            f"The server needs {cause.name}. Install genloop's `server` extra: in its "
            'clone, pip install ".[server]".'
        ) from None
    origins = [normalise_origin(origin) for origin in allow_origin or ()]
    options = flags.parse_options({"speculate": speculate or None, "timeout": timeout})
    try:
        # Listen before loading the model, so that a port in use fails at once.
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as cause:
        raise GenloopError(
            f"Cannot listen on {host}:{port}: {cause.strerror}. Try another --port."
        ) from None
    # Connections inherit this. Without it, each small write waits 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with listener, flags.open_model(model, load_args) as loaded:
        options = flags.load_draft_model(options, load_args)
        ModelHandle(loaded).validate_options(options)
        bound_address, bound_port, *_ = listener.getsockname()
        settings = ServerSettings(
            name=name or (Path(model).absolute().name if Path(model).exists() else model),
            api_key=api_key,
            max_batch=max_batch,
            max_queue=max_queue,
            max_body_bytes=max_body_bytes,
            max_prompt_tokens=max_prompt_tokens,
            options=options,
            body_timeout=body_timeout,
            shutdown_timeout=shutdown_timeout,
            is_loopback=ipaddress.ip_address(bound_address).is_loopback,
            allowed_hosts=[host, *(allow_host or ())],
            allowed_origins=origins,
        )
        if not (api_key or settings.is_loopback):
            note(f"warning: anyone who can reach {host} can use this server. Consider --api-key.")
        server = Server(loaded, settings)
        address = f"[{host}]" if ":" in host else host
        note(f"Serving {settings.name} at http://{address}:{bound_port}/v1")
        server.run_on(listener)
