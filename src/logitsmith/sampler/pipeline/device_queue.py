"""Off the CPU, a step returns before its tokens exist. It is finished from this queue when the host needs them."""

from collections import deque
from collections.abc import Callable

import torch

from logitsmith.kernels.backend import Outcome
from logitsmith.sampler.sequence import Sequence
from logitsmith.sampler.step import StepResult

MAX_LAG = 4  # the most steps by which the host's state may trail the device's

Finish = Callable[[Outcome], StepResult]  # given a step's outcome on the host, commits it if it asked for that


class _PendingResult:
    """What a `Step` holds of the queue. It lets go once it has the result, so that it keeps no sequence in memory."""

    def __init__(self, finish_oldest: Callable[[], None]) -> None:
        self._finish_oldest: Callable[[], None] | None = finish_oldest

    def set(self, result: StepResult) -> None:
        self._result, self._finish_oldest = result, None

    def wait(self) -> StepResult:
        while self._finish_oldest:  # steps finish in order, so any older ones come first
            self._finish_oldest()
        return self._result


class _QueuedStep:
    def __init__(self, outcome: Outcome, sequences: list[Sequence], finish: Finish, result: _PendingResult) -> None:
        self.sequences, self.finish, self.result = sequences, finish, result
        tensors = [torch.as_tensor(array) for array in outcome]
        # The copy starts now, since a later one would wait for whatever the caller queues on the device next.
        if tensors[0].is_cuda:
            self._copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
            self._arrival = torch.cuda.current_stream(tensors[0].device).record_event()
        else:
            self._copies, self._arrival = [tensor.clone() for tensor in tensors], None

    def wait_for_outcome(self) -> Outcome:
        if self._arrival is not None:
            self._arrival.synchronize()
        return Outcome(*(tensor.cpu().numpy() for tensor in self._copies))


class DeviceQueue:
    def __init__(self) -> None:
        self.steps: deque[_QueuedStep] = deque()

    def put(self, outcome: Outcome, committing: list[Sequence], finish: Finish) -> Callable[[], StepResult]:
        """Queue a step. Returns a function that waits for its result, but not for the steps queued after it."""
        result = _PendingResult(self._finish_oldest)
        self.steps.append(_QueuedStep(outcome, committing, finish, result))
        return result.wait

    def drain(self, keep: int = 0) -> None:
        """Wait for all but the last `keep` steps, and finish them."""
        while len(self.steps) > keep:
            self._finish_oldest()

    def _finish_oldest(self) -> None:
        step = self.steps[0]
        outcome = step.wait_for_outcome()
        try:
            step.result.set(step.finish(outcome))
            self.steps.popleft()
        except BaseException as error:
            # The caller already has the step's tokens, so sequences that went on without them would be silently wrong.
            # The step stays queued: the next attempt finds them failed, commits nothing and reports the cause.
            for sequence in step.sequences:
                sequence.fail(f"the commit of a token was ended by {type(error).__name__}")
            raise
