"""How much CPU time a request's masks may take. The whole batch waits for them."""

import weakref
from collections.abc import Iterable

MASK_SECONDS = 0.2  # for one mask
REPLAY_SECONDS = 0.0005  # more for each token, after the first, that a matcher has to take in before it
SEARCH_REPLAY_SECONDS = 0.0001  # the same on average, for a search: it replays the whole output at every fork

# Allowances are for one step, on average. A mask is a search of the vocabulary, so they grow with a larger one.
ALLOWANCE_TOKENS = 50_000
FIRST_ROW_SECONDS = 0.01
OTHER_ROW_SECONDS = 0.004
ALL_ROWS_SECONDS = 0.12  # at most, in a step that has other requests' rows too
LEAST_ROW_SECONDS = 0.0015  # but ordinary patterns need up to 1 ms, however many rows ask for them
ALONE_SECONDS = 0.1  # more, in a step that holds up no other request

CREDIT_SECONDS = 0.2  # how far a request may run ahead of its allowance
_EXHAUSTED_SECONDS = 0.3
_LAGGING_CREDIT_SECONDS = 0.1  # for all lagging requests together
_LAGGING_STEPS = 3  # a request whose debt has grown in this many steps in a row is slow, and not just having a spike


class Budget:
    """One for all the choices of a request, so that `n` does not multiply the credit. Unused time is not saved up."""

    def __init__(self, vocabulary_size: int, *, is_search: bool = False) -> None:
        self._is_search = is_search
        self._scale = max(1, vocabulary_size / ALLOWANCE_TOKENS)
        self.row_allowance = 0.0
        self.timeouts = 0  # in this step
        self._debt = self._earlier_debt = 0.0  # now, and when this step began
        self.credit = CREDIT_SECONDS  # in this step
        self._late_steps = 0  # in a row, before this one
        self._look_ahead_debt = self._way_debt = 0.0
        self.way_seconds = 0.0  # after which a row's search for ways to finish gives up

    def begin_step(self, rows: int, *, has_neighbours: bool) -> None:
        self._allow(rows, has_neighbours)
        self.timeouts = 0
        if self.is_overdrawn:  # the rows that ran the debt up have failed
            self._debt = 0
        self._late_steps = self._late_steps + 1 if self._debt > self._earlier_debt else 0
        self._earlier_debt, self.credit = self._debt, CREDIT_SECONDS

    def begin_ways(self, rows: int, *, has_neighbours: bool) -> None:
        """Searches for ways to finish have a debt of their own, for which they are cut short and no sequence fails."""
        self._allow(rows, has_neighbours)
        self.way_seconds = min(self.row_allowance + max(CREDIT_SECONDS - self._way_debt, 0) / rows, MASK_SECONDS / 2)

    def _allow(self, rows: int, has_neighbours: bool) -> None:
        allowance = FIRST_ROW_SECONDS + OTHER_ROW_SECONDS * (rows - 1)
        if has_neighbours or self._is_search:  # beams get a call of their own, though other requests wait for it
            allowance = min(allowance, max(ALL_ROWS_SECONDS, LEAST_ROW_SECONDS * rows))
        else:
            allowance += ALONE_SECONDS
        self.row_allowance = self._scale * allowance / rows

    def charge_ways(self, seconds: float, tokens: int) -> bool:
        """As `charge`. Only time past the point of giving up counts as a mask's, since there the grammar is slow."""
        self._way_debt = max(self._way_debt + min(seconds, self.way_seconds) - self.row_allowance, 0)
        return seconds > self.way_seconds and self.charge(seconds - self.way_seconds, tokens)

    def charge(self, seconds: float, tokens: int) -> bool:
        """Count a mask that came after `tokens` new tokens, and say whether it took more than its share."""
        replay_seconds = SEARCH_REPLAY_SECONDS if self._is_search else REPLAY_SECONDS
        excess = seconds - self.row_allowance - max(tokens - 1, 0) * replay_seconds
        self._debt = max(self._debt + excess, 0)
        return excess > 0

    def charge_look_ahead(self, seconds: float) -> None:
        """Count a search for forced text. It has a debt of its own, so that it makes no sequence fail."""
        if self.may_look_ahead:
            self._look_ahead_debt = max(self._look_ahead_debt + seconds - self.row_allowance, 0)

    @property
    def may_look_ahead(self) -> bool:
        """Once false, it stays so."""
        return self._look_ahead_debt <= CREDIT_SECONDS

    @property
    def is_overdrawn(self) -> bool:
        """If so at the end of a step, each row that took more than its share fails."""
        return self._debt > self.credit

    @property
    def is_lagging(self) -> bool:
        return self._debt > self._earlier_debt and self._late_steps + 1 >= _LAGGING_STEPS

    @property
    def is_exhausted(self) -> bool:
        """Whether this step has waited so long for the request that its other rows fail untried."""
        return self._debt > _EXHAUSTED_SECONDS or self.timeouts > 1


def share_credit(budgets: Iterable[Budget]) -> None:
    """At the end of a step. With a whole credit each, many lagging requests would hold the batch up for seconds."""
    lagging = [budget for budget in budgets if budget.is_lagging]
    for budget in lagging:
        budget.credit = _LAGGING_CREDIT_SECONDS / len(lagging)


_budgets = weakref.WeakValueDictionary[int, Budget]()


def budget_of(config: object, vocabulary_size: int, *, is_search: bool) -> Budget:
    """Sequences that were given one `SamplingParams` object have one config object. The caller must keep it alive."""
    return _budgets.get(id(config)) or _budgets.setdefault(id(config), Budget(vocabulary_size, is_search=is_search))
