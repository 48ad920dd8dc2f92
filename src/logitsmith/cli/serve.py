"""`logitsmith serve`: the OpenAI-compatible server."""

import importlib.util
import ipaddress
import socket
from typing import Annotated

import typer

from logitsmith import defaults
from logitsmith.cli import _options as options
from logitsmith.cli._terminal import report
from logitsmith.params import limits


def command(
    context: typer.Context,
    model: options.Model,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(envvar="LOGITSMITH_API_KEY", help="Require this bearer token.", show_default=False)
    ] = None,
    served_model_name: Annotated[str | None, typer.Option(help="The model's name in the API.")] = None,
    max_queue: Annotated[
        int, typer.Option(min=0, help="Most sequences that wait for the batch; more get a 429.")
    ] = limits.MAX_QUEUE,
    request_memory_mib: Annotated[
        int, typer.Option(min=1, help="Most memory for requests' bodies and unwritten replies; more get a 429.")
    ] = defaults.REQUEST_MEMORY_MIB,
    stall_seconds: Annotated[
        int, typer.Option(min=1, help="Drop a client that sends or reads nothing for this long, in mid-request.")
    ] = defaults.STALL_SECONDS,
    drain_seconds: Annotated[int, typer.Option(min=0, help="How long requests may go on after SIGTERM.")] = 30,
    access_log: Annotated[bool, typer.Option("--access-log", help="Print a line for each request.")] = False,
    dtype: options.Dtype = "auto",
    device: options.Device = "cpu",
    backend: options.Backend = None,
    max_batch_size: options.MaxBatchSize = defaults.MAX_BATCH_SIZE,
    max_model_len: options.MaxModelLen = None,
    kv_cache_tokens: options.KVCacheTokens = None,
    speculation: options.Speculation = True,
    generation_config: options.GenerationConfig = False,
    prefix_cache: options.PrefixCache = True,
    processor: options.Processors = None,
    valkey_url: options.ValkeyUrl = None,
    valkey_prefix: options.ValkeyPrefix = defaults.VALKEY_PREFIX,
    valkey_ttl: options.ValkeyTtl = defaults.VALKEY_TTL,
    telemetry_file: options.TelemetryFile = None,
    telemetry_deadline: options.TelemetryDeadline = defaults.TELEMETRY_DEADLINE,
) -> None:
    """Serve a model over OpenAI's API."""
    _check_installed()
    if api_key is not None and not (api_key.isascii() and api_key.isprintable() and api_key.strip() == api_key != ""):
        raise ValueError("--api-key: must be printable ASCII, not empty, and with no space at either end")
    with _bind(host, port) as listener, options.open_telemetry(context.params) as telemetry:
        sizes = {"max_batch_size": max_batch_size, "max_model_len": max_model_len, "kv_cache_tokens": kv_cache_tokens}
        settings = {"dtype": dtype, "device": device, "backend": backend, "processors": processor or ()}
        switches = {"speculation": speculation, "generation_config": generation_config, "prefix_cache": prefix_cache}
        engine = options.load_engine(model, telemetry=telemetry, **settings, **sizes, **switches)
        from logitsmith.server.process import Server

        name = served_model_name or model
        server = Server(
            engine,
            model=name,
            capacity=max_batch_size + max_queue,
            api_key=api_key,
            request_memory_mib=request_memory_mib,
            stall_seconds=stall_seconds,
            drain_seconds=drain_seconds,
            access_log=access_log,
        )
        survived = server.serve_until_signal(listener, lambda: _announce(name, listener, guarded=api_key is not None))
    raise typer.Exit(0 if survived else 1)


def _check_installed() -> None:
    for module in ("fastapi", "uvicorn", "prometheus_client"):
        if importlib.util.find_spec(module) is None:
            raise ImportError("the server needs the `serve` extra: pip install fastapi prometheus-client uvicorn")


def _bind(host: str, port: int) -> socket.socket:
    """Bound before the model is loaded, so that a port in use is known at once. It refuses clients until it listens."""
    if not host.strip():
        raise ValueError("--host: must not be empty; 0.0.0.0 is every address")
    # asyncio turns Nagle's algorithm off only where the protocol is given as TCP.
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        # On Windows, which alone has the first option, SO_REUSEADDR lets a second server bind a port that is in use.
        # Elsewhere it only lets a new server have a port whose last connections are still closing.
        listener.setsockopt(socket.SOL_SOCKET, getattr(socket, "SO_EXCLUSIVEADDRUSE", socket.SO_REUSEADDR), 1)
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise OSError(f"cannot listen on {host} port {port}: {error.strerror}") from None
    return listener


def _announce(name: str, listener: socket.socket, *, guarded: bool) -> None:
    address, port, *_ = listener.getsockname()
    if not guarded and not ipaddress.ip_address(address).is_loopback:
        report("warning: other machines can reach this server, and it has no --api-key")
    report(f"Serving {name} at http://{f'[{address}]' if ':' in address else address}:{port}")
