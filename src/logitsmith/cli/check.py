"""`logitsmith check`: the conformance kit."""

import os
from typing import Annotated, Any

import typer

from logitsmith.cli._json_input import parse_option
from logitsmith.cli._terminal import printable, report
from logitsmith.params import SamplingParams

_CANNOT_CHECK = 2
_NO_EFFECT = (
    "warning: the processor changed no logits, so this shows little. Pass the --config that turns it on, and --favour "
    "the tokens or text that it reacts to. For an observer, pass --side-output."
)


def command(
    processor: Annotated[
        str | None, typer.Argument(metavar="MODULE:CLASS", help="A processor of any kind, or a built-in's name.")
    ] = None,
    config: Annotated[
        list[str] | None,
        typer.Option(metavar="JSON", help="A request's config, or a BatchProcessor's extra_args; may be repeated."),
    ] = None,
    params: Annotated[str | None, typer.Option(metavar="JSON", help="Sampling parameters for those requests.")] = None,
    tokenizer: Annotated[str | None, typer.Option(help="A tokenizer's name on the hub, or its folder.")] = None,
    vocab_size: Annotated[int | None, typer.Option(min=1, help="By default the tokenizer's, or at least 64.")] = None,
    eos: Annotated[list[int] | None, typer.Option(help="An EOS token id; by default the tokenizer's.")] = None,
    favour: Annotated[
        list[str] | None, typer.Option(help="Text, or ids such as 7 or 3,4,5, for the fake model to say often.")
    ] = None,
    schedules: Annotated[int, typer.Option(min=1, help="How many schedules of 20 steps to try.")] = 12,
    seed: Annotated[int, typer.Option(help="Chooses the schedules.")] = 0,
    side_output: Annotated[
        str | None,
        typer.Option(
            metavar="MODULE:FUNCTION",
            help='Returns what an observer wrote for a request, whose name takes the place of "{request}" in --config.',
        ),
    ] = None,
) -> None:
    """Check that a processor gives each request, in any batch, what it gives that request alone.

    Exit status 0 if it passes, 1 at a fault, and 2 if it could not be checked.
    """
    from logitsmith.testing import ConformanceError, check_processor

    if processor is None and params is None:
        raise typer.BadParameter("name a processor, or give --params that turn a built-in one on")
    try:
        result = check_processor(
            processor,
            [parse_option(text, "--config") for text in config or ()],
            params=() if params is None else SamplingParams(**parse_option(params, "--params")),
            tokenizer=_tokenizer(tokenizer) if tokenizer else None,
            vocab_size=vocab_size,
            eos_token_ids=eos or None,
            favour=[_favoured(text) for text in favour or ()],
            schedules=schedules,
            seed=seed,
            side_output=side_output,
        )
    except ConformanceError as fault:
        print(printable(str(fault)))
        raise typer.Exit(1) from None
    except (ValueError, OSError) as error:
        if os.environ.get("LOGITSMITH_DEBUG"):
            raise
        report(f"error: {error}")
        raise typer.Exit(_CANNOT_CHECK) from None
    print(f"Passed: {result.rows:,} rows equal their solo runs, and the processor changed {result.changed:,} of them.")
    if result.recorded:
        print(f"It left a record, a note or a side output for {result.recorded:,}.")
    elif not result.changed:
        report(_NO_EFFECT)


def _favoured(text: str) -> str | list[int]:
    parts = text.split(",")
    return [int(part) for part in parts] if all(part.isdecimal() for part in parts) else text


def _tokenizer(name: str) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name)
