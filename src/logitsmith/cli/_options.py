"""The options of every command that loads a model."""

import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from logitsmith.params import SamplingParams

if TYPE_CHECKING:
    from logitsmith.engine import Engine
    from logitsmith.telemetry import Telemetry


def _engine(*names: str, **options: Any) -> Any:
    return typer.Option(*names, rich_help_panel="Engine", **options)


def _telemetry(**options: Any) -> Any:
    return typer.Option(rich_help_panel="Telemetry", **options)


Model = Annotated[str, typer.Argument(help="A model's name on the Hugging Face hub, or its folder.")]
Dtype = Annotated[str, _engine(help="float32, bfloat16 or float16; auto is float32 on a CPU, else the model's own.")]
Device = Annotated[str, _engine(help="A torch device, such as cpu or cuda.")]
Backend = Annotated[str | None, _engine(help="The sampler's kernels: cpu, portable or triton; by default, by device.")]
MaxBatchSize = Annotated[int, _engine(min=1, help="Most sequences that run together.")]
MaxModelLen = Annotated[int | None, _engine(min=1, help="Most tokens in one prompt and its output.")]
KVCacheTokens = Annotated[
    int | None, _engine(min=1, help="Most tokens cached for all sequences; by default, what fits 4 GiB.")
]
Speculation = Annotated[
    bool, _engine("--speculation/--no-speculation", help="Guess the next tokens, and check them all in one pass.")
]
GenerationConfig = Annotated[
    bool,
    _engine(
        "--generation-config/--no-generation-config",
        help="Use the model's recommended sampling settings where a request gives none.",
    ),
]
PrefixCache = Annotated[
    bool, _engine("--prefix-cache/--no-prefix-cache", help="Reuse the tokens that earlier requests had in common.")
]
Processors = Annotated[
    list[str] | None,
    _engine(
        "--processor",
        metavar="MODULE:CLASS",
        help="Register a processor; may be repeated. For one written for vLLM, set LOGITSMITH_ALIAS_V1=1.",
    ),
]

ValkeyUrl = Annotated[
    str | None,
    _telemetry(metavar="URL", envvar="LOGITSMITH_VALKEY_URL", help="Log to Valkey or Redis, as valkey://HOST:6379/0."),
]
ValkeyPrefix = Annotated[str, _telemetry(help="Put before each `req_id` to make its key; may be empty.")]
ValkeyTtl = Annotated[int, _telemetry(min=1, help="Seconds for which a key outlives its last write.")]
TelemetryFile = Annotated[Path | None, _telemetry(help="Append each token's record to this JSON Lines file.")]
TelemetryDeadline = Annotated[float, _telemetry(help="Most seconds that a reply waits for its records to be stored.")]
_TELEMETRY = ("valkey_url", "valkey_prefix", "valkey_ttl", "telemetry_file", "telemetry_deadline")
SEARCH_NOT_LOGGED = "warning: searches are not logged; `stats` gives the numbers of their outputs"


def open_telemetry(flags: Mapping[str, Any]) -> AbstractContextManager["Telemetry | None"]:
    """The sinks that a command's flags name, if any."""
    from logitsmith.telemetry.settings import configured

    if str(flags["telemetry_file"]) == "-":
        raise ValueError("--telemetry-file must name a file; --stats prints the same numbers")
    return configured(**{name: flags[name] for name in _TELEMETRY}) or nullcontext()


def with_req_id(params: SamplingParams, req_id: str) -> SamplingParams:
    """Parameters that log all their numbers under `req_id`, unless they have one of their own or a search."""
    given = params.extra_args or {}
    if given.get("req_id") is not None or params.search:
        return params
    return params.replace(extra_args={"normalization_constants": True, "entropy": True, **given, "req_id": req_id})


def sampling(name: str) -> Any:
    """The flag for a field of `SamplingParams`, which supplies its help and checks its value."""
    flag, description = "--" + name.replace("_", "-"), SamplingParams.model_fields[name].description
    return typer.Option(flag, help=description, rich_help_panel="Sampling", show_default=False)


def load_engine(model: str, **options: Any) -> "Engine":
    """`options` are `LLM`'s."""
    _quieten_transformers()
    from logitsmith.engine import assembly

    return assembly.load_engine(model, **options)


def _quieten_transformers() -> None:
    import transformers

    logging: Any = transformers.logging
    logging.set_verbosity_error()
    if not sys.stderr.isatty():
        logging.disable_progress_bar()
