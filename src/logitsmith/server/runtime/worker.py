"""The engine's side of the server: one thread that steps it for all clients."""

import logging
import queue
from collections.abc import Callable, Hashable, Sequence
from functools import partial

import torch

from logitsmith.engine import Delta, Engine, Request
from logitsmith.params import SamplingParams
from logitsmith.params.late_steps import late_steps
from logitsmith.server.runtime.cores import Cores

logger = logging.getLogger("logitsmith")

_PROBE = "logitsmith-probe"


class Worker:
    """`run` belongs to one thread. Any other may `submit`, `abort` and `stop`, which take effect between steps."""

    def __init__(self, engine: Engine, cores: Cores) -> None:
        self._engine = engine
        self._cores = cores
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._unfinished: dict[Hashable, int] = {}  # how many of each request's choices are unfinished

    def submit(self, requests: Sequence[Request]) -> None:
        self._commands.put(partial(self._submit, requests))

    def abort(self, request_ids: Sequence[Hashable]) -> None:
        self._commands.put(partial(self._abort, request_ids))

    def stop(self) -> None:
        self._commands.put(None)

    def run(self, deliver: Callable[[list[Delta]], None], fail: Callable[[list[Hashable]], None]) -> None:
        """Serve until stopped. `fail` gets the ids of the requests in a failed step. Raises if the engine has died."""
        while self._run_commands():
            self._cores.share()
            try:
                with late_steps.stepping():
                    deltas = self._engine.step()
            except Exception:
                logger.exception("a step of the engine failed")
                fail(self._recover())
            else:
                self._count(deltas)
                deliver(deltas)

    def _run_commands(self) -> bool:
        """Carry out the waiting commands, and sleep for more while there is nothing to step."""
        while not (self._engine.busy and self._commands.empty()):
            if (command := self._commands.get()) is None:
                return False
            command()
        return True

    def _submit(self, requests: Sequence[Request]) -> None:
        for request in requests:
            self._engine.submit(request)
            self._cores.watch(request.ready)
            self._unfinished[request.id] = request.params.n

    def _abort(self, request_ids: Sequence[Hashable]) -> None:
        for request_id in request_ids:
            self._engine.abort(request_id)
            self._unfinished.pop(request_id, None)

    def _count(self, deltas: list[Delta]) -> None:
        for delta in deltas:
            if delta.finish_reason and (left := self._unfinished.pop(delta.request_id, 1) - 1):
                self._unfinished[delta.request_id] = left

    def _recover(self) -> list[Hashable]:
        """A step that ran out of memory costs only the requests in the engine. A broken device fails the probe too."""
        lost, self._unfinished = list(self._unfinished), {}
        self._engine.reset("a step of the engine failed")
        probe(self._engine)
        return lost


def probe(engine: Engine) -> None:
    """Run the model and the sampler once on an idle engine, committing no token. This also compiles the kernels."""
    engine.submit(engine.request([0, 0][: engine.context], SamplingParams(max_tokens=0, prompt_logprobs=0), _PROBE))
    while engine.busy:
        engine.step()
    sampler, model = engine.sampler, engine.model
    sampler.add(_PROBE, SamplingParams(seed=0), prompt_ids=[0])
    logits = torch.zeros(1, sampler.vocabulary.size, dtype=model.dtype, device=model.device)
    sampler.step(logits, [_PROBE], commit=False)
    sampler.remove(_PROBE)
