"""Sound processors of each kind, and others with one fault planted in each."""

import math
import random
from typing import ClassVar

import pydantic

from logitsmith import DenseProcessor, Processor
from logitsmith.batch import BatchProcessor, MoveDirectionality


class Cycle(BatchProcessor):
    """Boosts `target` plus the output's length. It keeps its own books, as a class written for vLLM does."""

    argument = "target"

    def __init__(self, vllm_config, device, is_pin_memory):
        self.size = vllm_config.model_config.get_vocab_size()
        self.rows = {}

    @classmethod
    def validate_params(cls, params):
        if not isinstance((params.extra_args or {}).get("target", 0), int):
            raise ValueError("target must be an integer")

    def is_argmax_invariant(self):
        return False

    def update_state(self, batch_update):
        if batch_update:
            for row in batch_update.removed:
                self.rows.pop(row, None)
            for row, params, _, output in batch_update.added:
                self.add(row, (params.extra_args or {}).get(self.argument), output)
            for source, target, direction in batch_update.moved:
                self.move(source, target, direction == MoveDirectionality.SWAP)

    def add(self, row, target, output):
        self.rows.pop(row, None)
        if target is not None:
            self.rows[row] = (target, output)

    def move(self, source, target, swap):
        moving, displaced = self.rows.pop(source, None), self.rows.pop(target, None)
        if moving:
            self.rows[target] = moving
        if displaced and swap:
            self.rows[source] = displaced

    def apply(self, logits):
        for row, (target, output) in self.rows.items():
            logits[row, (target + len(output)) % self.size] += 100
        return logits


class KeepsReplacedState(Cycle):
    def add(self, row, target, output):
        if target is not None:
            self.rows[row] = (target, output)


class SwapsOnlyTrackedRows(Cycle):
    def move(self, source, target, swap):
        if not swap or (source in self.rows and target in self.rows):
            super().move(source, target, swap)


class MovesAsSwaps(Cycle):
    def move(self, source, target, swap):
        super().move(source, target, True)


class IgnoresRemovals(Cycle):
    def update_state(self, batch_update):
        super().update_state(batch_update and type(batch_update)(**{**vars(batch_update), "removed": []}))


class CopiesTheOutput(Cycle):
    def add(self, row, target, output):
        super().add(row, target, list(output))


class BatchCountsCalls(CopiesTheOutput):
    def apply(self, logits):
        logits = super().apply(logits)
        for _, output in self.rows.values():
            output.append(0)
        return logits


class TouchesOtherRows(Cycle):
    def apply(self, logits):
        for target, _ in self.rows.values():
            logits[:, target] = -math.inf
        return logits


class BatchFalselyInvariant(Cycle):
    def is_argmax_invariant(self):
        return True


class NoRepeats(Processor):
    """Discourages the tokens that the output holds."""

    name = "no_repeats"

    class Config(pydantic.BaseModel):
        penalty: float = 3.0

    def __init__(self):
        self.said = []

    def accept(self, token_id):
        self.said.append(token_id)

    def edit(self, history, edits):
        edits.bias(set(self.said), -self.config.penalty * history.random())
        self.note(len(self.said))


class CountsCalls(NoRepeats):
    calls = 0

    def edit(self, history, edits):
        self.calls += 1
        edits.ban([self.calls % 2])


class NotesItsCalls(CountsCalls):
    def edit(self, history, edits):
        self.calls += 1
        self.note(self.calls)


class SharesState(NoRepeats):
    said: ClassVar[list[int]] = []

    def __init__(self):
        pass


class SharesPrepared(NoRepeats):
    @classmethod
    def prepare(cls, config, vocabulary):
        return []

    def __init__(self):
        self.said = self.prepared


class RollsBackOneToken(NoRepeats):
    def rollback(self, count):
        self.said.pop()


class RemembersItsHistory(NoRepeats):
    """What it keeps from `edit` is not there when the tokens are replayed."""

    def edit(self, history, edits):
        self.history = history

    def accept(self, token_id):
        self.said.append(self.history.random())


class OwnRandomness(NoRepeats):
    def edit(self, history, edits):
        edits.bias({0: random.random()})


class Sharpen(DenseProcessor):
    name = "sharpen"
    argmax_invariant = True

    @classmethod
    def apply(cls, logits, rows):
        return logits * 2


class MixesRows(Sharpen):
    @classmethod
    def apply(cls, logits, rows):
        return logits.masked_fill(logits < logits.mean(), -1e4)


class FalselyInvariant(Sharpen):
    @classmethod
    def apply(cls, logits, rows):
        logits[:, 5] += 0.1


class DoesNothing(Processor):
    name = "does_nothing"

    def edit(self, history, edits):
        pass


class RemembersAWrongDraft(Processor):
    """Only a draft can be a token that it has banned, and `rollback` does not forget one."""

    name = "remembers"
    was_disobeyed = False

    def edit(self, history, edits):
        edits.ban(range(0, 64, 2))
        edits.bias({1: float(self.was_disobeyed)})

    def accept(self, token_id):
        self.was_disobeyed |= token_id % 2 == 0

    def rollback(self, count):
        pass


class PreparesAtRandom(DoesNothing):
    """One sampler prepares it only once."""

    @classmethod
    def prepare(cls, config, vocabulary):
        return random.random()

    def edit(self, history, edits):
        edits.bias({0: 100 * self.prepared})


class CachesItsRandomNumbers(DoesNothing):
    """A position's number changes only with a new seed."""

    def __init__(self):
        self.numbers = {}

    def edit(self, history, edits):
        edits.bias({0: self.numbers.setdefault(len(history.output_ids), history.random())})


class KeysItsStateBySeed(NoRepeats):
    """Only a fork has the parameters of another live sequence."""

    @classmethod
    def prepare(cls, config, vocabulary):
        return {}

    def edit(self, history, edits):
        if not hasattr(self, "seed"):
            self.seed = history.params.seed
            self.prepared[self.seed] = self.said
        edits.bias(set(self.prepared[self.seed]), -1.0)
