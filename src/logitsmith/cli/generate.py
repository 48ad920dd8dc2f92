"""`logitsmith generate`: stream completions to the terminal, or run a file of requests."""

import sys
from collections.abc import Callable
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from logitsmith import defaults
from logitsmith.cli import _options as options
from logitsmith.cli._json_input import parse_option
from logitsmith.cli._options import sampling
from logitsmith.cli._source import Format, Source, conversation
from logitsmith.cli._terminal import report
from logitsmith.params import InvalidRequest, SamplingParams

if TYPE_CHECKING:
    from logitsmith.engine import Engine

_OBJECT_FLAGS = ("confidence_stop", "repetition_detection", "after_thinking", "search")


def _object_flag(name: str) -> Any:
    """The flag for a field of `SamplingParams` that is an object."""
    option = sampling(name)
    option.metavar = "JSON"
    return option


def command(
    context: typer.Context,
    model: options.Model,
    prompt: Annotated[
        list[str] | None, typer.Option("--prompt", "-p", help="Text to complete; may be repeated.")
    ] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Send each prompt as a user's message.")] = False,
    system: Annotated[str | None, typer.Option(help="A system message; implies `--chat`.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each prompt.")] = False,
    explain: Annotated[
        bool, typer.Option("--explain", help="Colour the text by entropy, and show what each stage did to each token.")
    ] = False,
    source: Annotated[
        Path | None, typer.Option("--input", help="A file of requests or prompts; `-` is standard input.")
    ] = None,
    input_format: Annotated[
        Format | None, typer.Option(help="The format of `--input`; by default, by its extension, or else JSON Lines.")
    ] = None,
    keep: Annotated[
        list[str] | None,
        typer.Option(metavar="NAMES", help="Columns or fields of `--input` to carry to the results, as `a,b`."),
    ] = None,
    output: Annotated[Path | None, typer.Option(help="Where the results of `--input` go; a rerun continues.")] = None,
    max_tokens: Annotated[int | None, sampling("max_tokens")] = None,
    temperature: Annotated[float | None, sampling("temperature")] = None,
    top_k: Annotated[int | None, sampling("top_k")] = None,
    top_p: Annotated[float | None, sampling("top_p")] = None,
    min_p: Annotated[float | None, sampling("min_p")] = None,
    repetition_penalty: Annotated[float | None, sampling("repetition_penalty")] = None,
    frequency_penalty: Annotated[float | None, sampling("frequency_penalty")] = None,
    presence_penalty: Annotated[float | None, sampling("presence_penalty")] = None,
    mirostat: Annotated[int | None, sampling("mirostat")] = None,
    mirostat_tau: Annotated[float | None, sampling("mirostat_tau")] = None,
    mirostat_eta: Annotated[float | None, sampling("mirostat_eta")] = None,
    adaptive_target: Annotated[float | None, sampling("adaptive_target")] = None,
    adaptive_decay: Annotated[float | None, sampling("adaptive_decay")] = None,
    confidence_stop: Annotated[str | None, _object_flag("confidence_stop")] = None,
    repetition_detection: Annotated[str | None, _object_flag("repetition_detection")] = None,
    after_thinking: Annotated[str | None, _object_flag("after_thinking")] = None,
    search: Annotated[str | None, _object_flag("search")] = None,
    prediction: Annotated[str | None, sampling("prediction")] = None,
    seed: Annotated[int | None, sampling("seed")] = None,
    stop: Annotated[list[str] | None, sampling("stop")] = None,
    n: Annotated[int | None, sampling("n")] = None,
    logprobs: Annotated[int | None, sampling("logprobs")] = None,
    stats: Annotated[bool | None, sampling("stats")] = None,
    return_sampling_mask: Annotated[bool | None, sampling("return_sampling_mask")] = None,
    params: Annotated[
        str, typer.Option(metavar="JSON", help="Any sampling parameters; flags win.", rich_help_panel="Sampling")
    ] = "{}",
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
    """Stream completions to the terminal, or run a file of requests."""
    fields = _sampling_fields(params, context.params)
    checked = SamplingParams(**fields)
    chat = chat or system is not None
    _check_mode(prompt, source, output)
    if source is None and (input_format or keep):
        raise ValueError("--input-format and --keep need --input")
    if explain and (as_json or source is not None):
        raise ValueError("--explain needs --prompt, and cannot be used with --json or --input")
    if explain and checked.search:
        raise ValueError("--explain shows single draws, and cannot explain a search; --stats describes its outputs")
    _check_files(input=source, output=output, telemetry_file=telemetry_file)
    sizes = {"max_batch_size": max_batch_size, "max_model_len": max_model_len, "kv_cache_tokens": kv_cache_tokens}
    settings: dict[str, Any] = {"dtype": dtype, "device": device, "backend": backend, "processors": processor or ()}
    with options.open_telemetry(context.params) as telemetry:
        settings |= {"speculation": speculation, "generation_config": generation_config, "prefix_cache": prefix_cache}
        load = partial(options.load_engine, model, telemetry=telemetry, **settings, **sizes)
        if source is not None:
            reading = Source(str(source), input_format, _names(keep or []), chat, system, generation_config)
            succeeded = _run_file(reading, output, fields, model, load, max_batch_size)
        else:
            prompts = [conversation(text, system) if chat else text for text in prompt or ()]
            from logitsmith.cli._prompt_run import run_prompts

            succeeded = run_prompts(load(), prompts, checked, as_json=as_json, explain=explain)
    if telemetry and telemetry.lost:
        report(f"warning: {telemetry.lost:,} telemetry records were lost")
    raise typer.Exit(0 if succeeded else 1)


def _sampling_fields(params: str, flags: dict[str, Any]) -> dict[str, Any]:
    fields = parse_option(params, "--params")
    given = {name: value for name, value in flags.items() if value not in (None, (), [])}
    given |= {name: parse_option(given[name], "--" + name.replace("_", "-")) for name in _OBJECT_FLAGS if name in given}
    return fields | {name: given[name] for name in SamplingParams.model_fields if name in given}


def _check_mode(prompts: list[str] | None, source: Path | None, output: Path | None) -> None:
    if bool(prompts) == (source is not None):
        raise ValueError("give either --prompt TEXT or --input FILE")
    if prompts and not all(prompts):
        raise InvalidRequest("prompt: must not be empty", "prompt")
    if prompts and output:
        raise ValueError("--output needs --input; to keep the results of --prompt, redirect --json to a file")


def _check_files(**paths: Path | None) -> None:
    named = {"--" + name.replace("_", "-"): path for name, path in paths.items() if path and str(path) != "-"}
    for (flag, path), (other_flag, other) in combinations(named.items(), 2):
        if path.resolve() == other.resolve() or (path.is_file() and other.is_file() and path.samefile(other)):
            raise ValueError(f"{flag} and {other_flag} must be different files")


def _names(options: list[str]) -> list[str]:
    return [name.strip() for option in options for name in option.split(",") if name.strip()]


def _run_file(
    source: Source, output: Path | None, fields: dict[str, Any], model: str, load: Callable[[], "Engine"], window: int
) -> bool:
    from logitsmith.cli._request_file import read_requests

    data = sys.stdin.buffer.read() if source.name == "-" else Path(source.name).read_bytes()
    lines = list(read_requests(data, fields, model, source))
    from logitsmith.cli._file_run import FileRun
    from logitsmith.cli._result_file import open_results

    if output is None or str(output) == "-":
        return FileRun(lines, None, model).run(load, window)
    with open_results(output) as results:
        return FileRun(lines, results, model).run(load, window)
