"""Sound observers, and others with one fault planted in each."""

from collections import defaultdict

import pydantic

from logitsmith import Processor
from tests.testing.specimens import Cycle, KeepsReplacedState

LOGS = defaultdict(list)


def read_log(name):
    return LOGS.pop(name)


class Logger(Cycle):
    """Logs each row's normaliser under the name that its request gives, as a class written for vLLM does."""

    argument = "name"

    def apply(self, logits):
        for row, (name, _) in self.rows.items():
            LOGS[name].append({"name": name, "log_z": logits[row].logsumexp(0)})
        return logits


class KeepsTheOldName(Logger, KeepsReplacedState):
    pass


class LogsWhenItLeaves(Logger):
    """Sound: it holds a request's values until its row is taken away."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.held = defaultdict(list)

    def update_state(self, batch_update):
        super().update_state(batch_update)
        for name in self.held.keys() - {name for name, _ in self.rows.values()}:
            LOGS[name] += self.held.pop(name)

    def apply(self, logits):
        for row, (name, _) in self.rows.items():
            self.held[name].append(float(logits[row].max()))
        return logits


class LogsItsTokens(Processor):
    name = "logs_its_tokens"

    class Config(pydantic.BaseModel):
        name: str

    def observe_token(self, history, token):
        LOGS[self.config.name].append(token.token_id)
        token.keep(self.config.name)


class Surprise(Processor):
    """Keeps the output's total surprise, and changes nothing."""

    name = "surprise"

    def observe_token(self, history, token):
        token.keep((history.last_record or 0) - token.logprob)


class Cools(Surprise):
    """Truncates harder as the surprise grows, and stops in the end."""

    def edit(self, history, edits):
        edits.set(top_k=max(1, 20 - int(history.last_record or 0)))

    def observe_token(self, history, token):
        super().observe_token(history, token)
        if (history.last_record or 0) > 20:
            token.stop("too surprising")


class TotalsInItself(Surprise):
    total = 0.0

    def observe_token(self, history, token):
        self.total -= token.logprob
        token.keep(self.total)


class StopsByItsCalls(Surprise):
    calls = 0

    def observe_token(self, history, token):
        self.calls += 1
        if self.calls > 1:
            token.stop("enough")


class SetsByItsCalls(Surprise):
    calls = 0

    def edit(self, history, edits):
        self.calls += 1
        edits.set(top_k=64 - self.calls % 32)


class CopiesItsRecords(Surprise):
    """Its copy is right after any rewind, but a snapshot brings back only the records."""

    def __init__(self):
        self.totals = {}

    def observe_token(self, history, token):
        position = len(history.output_ids)
        self.totals[position] = self.totals.get(position - 1, 0) - token.logprob
        token.keep(self.totals[position])
