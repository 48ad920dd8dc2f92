"""Off the CPU, a step returns before its tokens exist. It is finished from this queue when the host needs them."""

from collections import deque
from collections.abc import Callable, Collection
from typing import NamedTuple

from logitsmith.kernels.backend import Outcome
from logitsmith.sampler.pipeline.host_copy import HostCopy
from logitsmith.sampler.sequence import Sequence
from logitsmith.sampler.step import StepResult

MAX_QUEUED = 256  # steps in all, such as those of a host's slices, which commit nothing and share no sequence

Finish = Callable[[Outcome], StepResult]  # given a step's outcome on the host, commits it if it asked for that


class _PendingResult:
    """What a `Step` holds of the queue. It lets go once it has the result, so that it keeps no sequence in memory."""

    def __init__(self, copy: HostCopy, finish_oldest: Callable[[], None]) -> None:
        self.copy = copy
        self._finish_oldest: Callable[[], None] | None = finish_oldest

    def set(self, result: StepResult) -> None:
        self._result, self._finish_oldest = result, None

    def wait(self) -> StepResult:
        self.copy.wait()  # the older steps' copies arrive before it, so this is the only wait
        while self._finish_oldest:  # steps finish in order, so any older ones come first
            self._finish_oldest()
        return self._result


class _QueuedStep(NamedTuple):
    owners: set[Sequence]
    committing: list[Sequence]
    finish: Finish
    result: _PendingResult
    removed: list[Sequence]  # those whose last step this is, and whose slots are freed after it


class DeviceQueue:
    def __init__(self) -> None:
        self.steps: deque[_QueuedStep] = deque()

    def put(
        self, outcome: Outcome, owners: list[Sequence], committing: list[Sequence], finish: Finish
    ) -> Callable[[], StepResult]:
        """Queue a step. Returns a function that waits for its result, but not for the steps queued after it."""
        result = _PendingResult(HostCopy(outcome), self._finish_oldest)
        self.steps.append(_QueuedStep(set(owners), committing, finish, result, []))
        return result.wait

    def drain(self, keep: int = 0) -> None:
        """Wait for all but the last `keep` steps, and finish them."""
        if len(self.steps) > keep:
            self.steps[-keep - 1].result.copy.wait()
        while len(self.steps) > keep:
            self._finish_oldest()

    def drain_for(self, sequences: Collection[Sequence]) -> None:
        """Finish the steps up to the last that has a row of these sequences."""
        ages = (age for age, step in enumerate(reversed(self.steps)) if not step.owners.isdisjoint(sequences))
        self.drain(keep=next(ages, len(self.steps)))

    def make_room(self, sequences: Collection[Sequence], lag: int) -> None:
        """Before a step of these sequences, leave at most `lag` steps that commit or that have a row of theirs."""
        steps = enumerate(reversed(self.steps))
        ages = [age for age, step in steps if step.committing or not step.owners.isdisjoint(sequences)]
        self.drain(keep=min([*ages[lag:], MAX_QUEUED]))

    def close_later(self, sequence: Sequence) -> None:
        """Free the sequence's slot once its queued steps are finished, with no wait for them."""
        if step := next((step for step in reversed(self.steps) if sequence in step.owners), None):
            step.removed.append(sequence)
        else:
            sequence.close()

    def _finish_oldest(self) -> None:
        step = self.steps[0]
        outcome = Outcome(*step.result.copy.read())
        try:
            step.result.set(step.finish(outcome))
            self.steps.popleft()
        except BaseException as error:
            # The caller already has the step's tokens, so sequences that went on without them would be silently wrong.
            # The step stays queued: the next attempt finds them failed, commits nothing and reports the cause.
            for sequence in step.committing:
                sequence.fail(f"the commit of a token was ended by {type(error).__name__}")
            raise
        for sequence in step.removed:
            sequence.close()
