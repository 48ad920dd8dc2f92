"""What to do about a fault, judged from the events that a shrunk schedule still needs."""

from logitsmith.testing.kinds import is_users
from logitsmith.testing.schedule import Action, Event
from logitsmith.testing.subject import Subject

SHARED = (
    "The same schedule does not give the same results twice. So state is shared between sequences (a class attribute, "
    "a global, or a change to `config` or `prepared`), or the processor uses a clock or randomness of its own."
)
INVARIANCE = "Drop the claim, or keep the likeliest token on top even in a near tie."
_PURE = "`{}` changed `self.{}`, but it may run any number of times. Change state in `accept`, or use `token.keep`."
_ROWS = (
    "In `update_state`, follow `removed`, `added` and `moved` in that order, and drop a row's old state whenever "
    "any request takes the row. In `apply`, touch only the rows that asked."
)
_LIVE_OUTPUT = "Work from the live list of output ids that `added` gives, never from a copy or a count of calls."
_NEIGHBOURS = "Keep each sequence's state on its own instance, and let no row's result depend on another row."
_ROLLBACK = "`rollback(count)` must undo all that `count` calls of `accept` did, for any tokens. Or leave it out."
_ANOTHER_SAMPLER = "`prepare` must give the same result in every sampler."
_TOKENS = "State must be a function of the config, the prompt, and the committed tokens with their records."


def for_schedule(subject: Subject, played: list[Event], state_change: tuple[str, str] | None) -> list[str]:
    actions = {event.action for event in played}
    has_neighbours = len({name for event in played for name in event.names}) > 1
    if subject.processor is None or (actions <= {Action.JOIN, Action.STEP} and not has_neighbours):
        return [_LIVE_OUTPUT] if subject.is_batch and len(played) > 2 else []
    if subject.is_batch:
        return [_ROWS if has_neighbours else _LIVE_OUTPUT]
    remedies = [_PURE.format(*state_change)] if state_change else []
    if actions & {Action.REWIND, Action.DRAFT} and is_users(subject.processor, "rollback"):
        remedies.append(_ROLLBACK)
    if remedies:
        return remedies
    if Action.MOVE in actions and is_users(subject.processor, "prepare"):
        return [_ANOTHER_SAMPLER, _TOKENS]
    return [_NEIGHBOURS, _TOKENS] if has_neighbours else [_TOKENS]
