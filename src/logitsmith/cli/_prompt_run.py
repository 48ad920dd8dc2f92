"""Running `--prompt`: the prompts are one batch, and their choices are printed in turn."""

import dataclasses
import sys
from collections import defaultdict, deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from typing import Any

from logitsmith.cli._explain import print_explained
from logitsmith.cli._options import SEARCH_NOT_LOGGED, with_req_id
from logitsmith.cli._progress import Bars
from logitsmith.cli._result_file import result_json
from logitsmith.cli._terminal import printable, report, write_json
from logitsmith.engine import Delta, Engine, Request
from logitsmith.engine.results import add_delta, empty_result
from logitsmith.params import SamplingParams
from logitsmith.sampler.observers.explained import Explained


def run_prompts(engine: Engine, prompts: list[Any], params: SamplingParams, *, as_json: bool, explain: bool) -> bool:
    """Returns whether every choice succeeded."""
    if engine.sampler.telemetry and params.search:
        report(SEARCH_NOT_LOGGED)
    requests, total = _requests(engine, prompts, params, explain), len(prompts) * params.n
    # Plain text cannot show stats, masks or logprobs, so a request for them is printed as JSON.
    logprobs = params.logprobs is not None or params.prompt_logprobs is not None
    as_json = as_json or logprobs or params.stats or params.return_sampling_mask
    with closing(_steps(engine, requests)) as steps:
        deltas = _searched(steps, requests) if params.search else (delta for step in steps for delta in step)
        if explain:
            return print_explained(_one_at_a_time(deltas, params.n), total)
        if as_json:
            return _print_json(deltas, requests)
        return _print_text(_one_at_a_time(deltas, params.n), total, params)


def _requests(engine: Engine, prompts: list[Any], params: SamplingParams, explain: bool) -> list[Request]:
    """Each has its prompt's position as its id. All are checked before any starts."""
    each = [params] * len(prompts)
    if engine.sampler.telemetry:
        each = [with_req_id(params, f"prompt-{position + 1}") for position in range(len(prompts))]
    requests = engine.requests(list(zip(prompts, map(Explained.of, each) if explain else each, strict=True)))
    return [dataclasses.replace(request, id=position) for position, request in enumerate(requests)]


def _steps(engine: Engine, requests: list[Request]) -> Generator[list[Delta], None, None]:
    try:
        for request in requests:
            engine.submit(request)
        while engine.busy:
            yield engine.step()
    finally:
        engine.reset("the command was interrupted")  # this ends the logs and the preparation of what is unfinished


def _searched(steps: Iterable[list[Delta]], requests: list[Request]) -> list[Delta]:
    """The deltas are kept until the bar has gone, since it would overwrite their text."""
    deltas: list[Delta] = []
    with Bars(shown=sys.stderr.isatty()) as bars:
        for step in steps:
            deltas += step
            bars.show_searches(requests)
    return deltas


def _print_json(deltas: Iterable[Delta], requests: list[Request]) -> bool:
    results = {request.id: empty_result(request) for request in requests}
    for delta in deltas:
        add_delta(results[delta.request_id], delta)
    for request in requests:
        write_json(result_json(results[request.id], request.params))
    errors = [choice.error for result in results.values() for choice in result.choices if choice.error]
    for error in dict.fromkeys(errors):
        report(f"error: {error}")
    return not errors


def _print_text(deltas: Iterable[Delta], total: int, params: SamplingParams) -> bool:
    finished, succeeded, opening = 0, True, True
    for delta in deltas:
        if opening and total > 1:
            if finished:
                print()
            print(f"--- {finished + 1} of {total} ---")
        opening = delta.finish_reason is not None
        finished += opening
        print(printable(delta.text), end="\n" if opening else "", flush=True)
        if isinstance(delta.stop_reason, str) and delta.stop_reason not in params.stop:  # a processor's reason
            report(f"stopped: {delta.stop_reason}")
        if delta.score is not None:
            report(f"score: {delta.score:.4f}")
        if delta.error:
            report(f"error: {delta.error}")
            succeeded = False
    return succeeded


def _one_at_a_time(deltas: Iterable[Delta], n: int) -> Iterator[Delta]:
    """The choices run together; pass on the first that is unfinished, and hold the others until their turn."""
    waiting: defaultdict[tuple[Any, int], deque[Delta]] = defaultdict(deque)
    turn = 0
    for delta in deltas:
        waiting[delta.request_id, delta.index].append(delta)
        while ready := waiting[divmod(turn, n)]:
            turn += ready[0].finish_reason is not None
            yield ready.popleft()
