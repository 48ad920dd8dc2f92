"""The caller's side of a round: jobs become one batch of vLLM's requests, and the worker's reports become paths."""

import contextlib
import json
import uuid
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import vllm

from logitsmith.hosts.vllm.searching.messages import METHOD, TICKET_KEY, Order, Report, end_token, unpacked
from logitsmith.params import InvalidRequest, SamplingParams
from logitsmith.sampler import is_dead_end
from logitsmith.search import Expand, Job, Path, Sample

Answer = Path | str | InvalidRequest  # a job's path, or the cause of a fault, or a refusal


@dataclass(frozen=True)
class _State:
    """A path's `state`. The worker keeps the job's records and random stream for as long as this object lives."""

    ticket: str


class Rounds:
    """Runs jobs in a `vllm.LLM`. Whatever ends its `with` block, it leaves nothing in the engine or the workers."""

    def __init__(self, llm: Any, vocab_size: int) -> None:
        self._llm, self._engine, self._end = llm, llm.llm_engine, end_token(vocab_size)
        self._prompts: Sequence[list[int]] = ()
        self._seeds: Sequence[int] = ()
        self._states: weakref.WeakSet[_State] = weakref.WeakSet()
        self._running: list[str] = []
        self.cached_tokens: dict[int, int] = {}  # by search: of its prompt, when its first job ran

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(Exception):  # an engine that has died holds nothing, and must not hide the cause
            self._engine.abort_request(self._running)
        with contextlib.suppress(Exception):
            self._call("close")

    def open(
        self, prompts: Sequence[list[int]], params: Sequence[SamplingParams], seeds: Sequence[int]
    ) -> tuple[int, InvalidRequest] | None:
        """Start one search for each prompt, or return the first that the worker refuses. `seeds` serve the beams."""
        self._prompts, self._seeds = prompts, seeds
        texts = [each.model_dump_json(exclude_unset=True, exclude={"prediction"}) for each in params]
        refused = self._call("open", list(zip(prompts, texts, strict=True)))
        return refused and (refused[0], InvalidRequest(*refused[1:]))

    def run(self, jobs: Sequence[tuple[int, Job]]) -> list[Answer]:
        """Answer each job, which comes after the position of its search."""
        answers: dict[int, Answer] = {}
        waiting = dict(enumerate(jobs))
        while waiting:
            answers |= zip(waiting, self._run_once(list(waiting.values())), strict=True)
            # A job that happens to draw `end_token` ends vLLM's request too soon, and goes on in another.
            waiting = {
                at: (search, job._replace(path=path))
                for at, (search, job) in waiting.items()
                if isinstance(job, Sample) and isinstance(path := answers[at], Path) and _is_short(path, job.length)
            }
        return list(answers.values())

    def _run_once(self, jobs: Sequence[tuple[int, Job]]) -> list[Answer]:
        orders = [self._order(search, job) for search, job in jobs]
        self._call("submit", orders, [state.ticket for state in self._states])
        outputs, answers = self._generate(orders), []
        for (search, job), order, report in zip(jobs, orders, self._call("collect"), strict=True):
            output = outputs[order.ticket]
            self.cached_tokens.setdefault(search, output.num_cached_tokens or 0)
            answers.append(self._answer(job, order.ticket, Report(*report), list(output.outputs[0].token_ids)))
        return answers

    def _order(self, search: int, job: Job) -> Order:
        start = uuid.uuid4().hex, search, job.path.token_ids, job.path.state and job.path.state.ticket
        if isinstance(job, Expand):
            return Order(*start, self._seeds[search], len(job.path.tokens) + 1, job.best)
        return Order(*start, job.seed, job.length, 0)

    def _generate(self, orders: list[Order]) -> dict[str, Any]:
        """vLLM's output for each ticket. Unlike `LLM.generate`, this knows which requests to abort on an interrupt."""
        self._running = [order.ticket for order in orders]
        for order in orders:
            # Nothing here changes the logits, so they reach the plug-in raw. It leaves one token for the greedy draw.
            params = vllm.SamplingParams(
                temperature=0,
                max_tokens=order.length - len(order.output_ids),
                ignore_eos=True,
                stop_token_ids=[self._end],
                detokenize=False,
                output_kind=vllm.sampling_params.RequestOutputKind.FINAL_ONLY,
                extra_args={TICKET_KEY: order.ticket.encode()},
            )
            prompt = {"type": "token", "prompt_token_ids": self._prompts[order.search] + order.output_ids}
            self._engine.add_request(order.ticket, prompt, params)
        outputs: dict[str, Any] = {}
        while self._engine.has_unfinished_requests():
            outputs |= {output.request_id: output for output in self._engine.step() if output.finished}
        self._running = []
        return outputs

    def _answer(self, job: Job, ticket: str, report: Report, taken_ids: list[int]) -> Answer:
        if report.error and not is_dead_end(report.error):
            return InvalidRequest(report.error, "search") if report.is_refusal else report.error
        # Under async scheduling vLLM may run a request for one step more than it keeps.
        if not taken_ids or taken_ids != report.handed_ids[: len(taken_ids)]:
            return "vLLM did not take the tokens that logitsmith drew: name Processors last among the logits processors"
        tokens = tuple(map(unpacked, report.tokens))
        if isinstance(job, Expand):
            return Path(job.path.tokens, dead_end=report.error, candidates=tokens)
        self._states.add(state := _State(ticket))
        return Path(job.path.tokens + tokens, state, report.has_stopped, report.stop_reason, report.error)

    def _call(self, *message: Any) -> Any:
        """Every rank gets the message and does the same, so the first one's answer serves."""
        return json.loads(self._llm.collective_rpc(METHOD, args=(json.dumps(message).encode(),))[0])


def _is_short(path: Path, length: int) -> bool:
    return not path.has_ended and len(path.tokens) < length
