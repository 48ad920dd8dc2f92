"""How much CPU time a request's masks may take. The whole batch waits for them."""

import weakref

MASK_SECONDS = 0.2  # for one mask
REPLAY_SECONDS = 0.0005  # more for each token that a matcher has to take in first
ALLOWANCE_SECONDS = 0.01  # for each step, on average
ALLOWANCE_TOKENS = 50_000  # a mask is a search of the vocabulary, so a larger one gets more in proportion
OTHER_ROWS_SHARE = 0.4  # of the allowance, for each of the request's rows after the first
CREDIT_SECONDS = 0.3  # how far ahead of its allowance a request may be


class Budget:
    """One for all the choices of a request, so that `n` does not multiply the credit. Unused time is not saved up."""

    def __init__(self, vocabulary_size: int) -> None:
        self.allowance = ALLOWANCE_SECONDS * max(1, vocabulary_size / ALLOWANCE_TOKENS)
        self._row_allowance = self.allowance
        self._debt = 0.0

    def begin_step(self, rows: int) -> None:
        self._row_allowance = self.allowance * (1 + OTHER_ROWS_SHARE * (rows - 1)) / rows
        if self._debt > CREDIT_SECONDS:  # the rows that ran it up have failed
            self._debt = 0

    def charge(self, seconds: float, tokens: int) -> bool:
        """Count a mask that came after `tokens` new tokens. False if it is one of those that overdraw the budget."""
        excess = seconds - self._row_allowance - tokens * REPLAY_SECONDS
        self._debt = max(self._debt + excess, 0)
        return excess <= 0 or self._debt <= CREDIT_SECONDS

    @property
    def is_exhausted(self) -> bool:
        """Whether so many of this step's rows have overdrawn it that the rest are not to be tried."""
        return self._debt > CREDIT_SECONDS + MASK_SECONDS


_budgets = weakref.WeakValueDictionary[int, Budget]()


def budget_of(config: object, vocabulary_size: int) -> Budget:
    """Sequences that were given one `SamplingParams` object have one config object. The caller must keep it alive."""
    return _budgets.get(id(config)) or _budgets.setdefault(id(config), Budget(vocabulary_size))
