"""Gets a step's masks from the runners, which work side by side."""

import math
from collections import Counter, defaultdict, deque

from logitsmith.processors.grammar.budget import MASK_SECONDS, Budget, share_credit
from logitsmith.processors.grammar.child.resources import MEMORY_BYTES
from logitsmith.processors.grammar.parser import Parser
from logitsmith.processors.grammar.process import Ended
from logitsmith.processors.grammar.runner import Runner, shrink_largest


def compute_masks(parsers: list[Parser], batch_size: int | None, *, for_ways: bool = False) -> None:
    """Leave each parser with its next mask, or the cause of its failure. `batch_size` is in sequences, if known.

    `for_ways` is for a later call in the same step, in which the parsers want ways to finish.
    """
    asked = [parser for parser in parsers if parser.needs_mask]
    owned = Counter(parser.budget for parser in parsers)
    budgets = Counter(parser.budget for parser in asked)
    for budget, rows in budgets.items():
        begin = budget.begin_ways if for_ways else budget.begin_step
        begin(rows, has_neighbours=owned[budget] != batch_size)
    waiting, suspects = asked, set[Parser]()
    while waiting:  # once, unless a process ends
        _ask_runners(waiting, suspects)
        waiting = [parser for parser in waiting if parser.needs_mask and not parser.budget.is_exhausted]
        waiting.sort(key=lambda parser: parser not in suspects)  # a suspect gets a process that nobody has filled
    shrink_largest()
    share_credit(budgets)
    for parser in asked:
        if parser.needs_mask:
            parser.fail("it is too slow: the request's other choices have used up the step's time")
        elif parser.was_slow and parser.budget.is_overdrawn:
            parser.fail(f"it is too slow: its tokens keep taking over {parser.budget.row_allowance * 1000:.1f} ms each")


def _ask_runners(parsers: list[Parser], suspects: set[Parser]) -> None:
    groups: dict[Runner, deque[Parser]] = defaultdict(deque)
    for parser in parsers:
        groups[parser.runner].append(parser)
    locked, exhausted = [], set[Budget]()
    try:
        for runner, group in groups.items():
            runner.process.lock.acquire()
            locked.append(runner)
            _send(runner, group, suspects)
        replying = list(groups.items())
        while replying:  # in turns, since a runner whose replies are not read soon has to wait
            replying = [(runner, group) for runner, group in replying if _receive(runner, group, suspects, exhausted)]
    finally:
        for runner in locked:
            if groups[runner]:  # replies that are still to come would be taken for those of the next step
                runner.process.stop()
            runner.process.lock.release()


def _send(runner: Runner, group: deque[Parser], suspects: set[Parser]) -> None:
    """If this fails, it empties the group."""
    try:
        runner.load({parser.grammar.id: parser.grammar.source for parser in group})
        runner.send([parser.job() for parser in group])
    except Ended:
        _suspect(group[0], suspects)
        group.clear()
    except ValueError as error:  # no process could be started
        while group:
            group.pop().fail(str(error))


def _receive(runner: Runner, group: deque[Parser], suspects: set[Parser], exhausted: set[Budget]) -> bool:
    """Give the group's first parsers their replies and take them out. Returns whether there were any."""
    # Replies come in batches, so the next could wait for any parser that is left.
    if not group or (exhausted and any(parser.budget in exhausted for parser in group)):
        return False
    try:
        replies = runner.receive()
    except Ended as ended:
        parser = next((parser for parser in group if parser.id == ended.mark), group[0])
        if parser.job_looks_ahead:  # the mask may be sound, so it is tried again alone
            parser.budget.charge_look_ahead(math.inf)
        elif ended.was_timed_out(parser.time_limit):
            parser.fail(f"it is too slow: one token took over {MASK_SECONDS:g} s")
            parser.budget.timeouts += 1
            if parser.budget.is_exhausted:
                exhausted.add(parser.budget)
        else:
            _suspect(parser, suspects)
        return False
    for reply in replies:
        parser = group[0]
        parser.take(reply)
        group.popleft()
        if parser.was_slow and parser.budget.is_exhausted:
            exhausted.add(parser.budget)
    return True


def _suspect(parser: Parser, suspects: set[Parser]) -> None:
    """The process ended on this parser's turn. Others may have filled its memory, so only a second time counts."""
    if parser in suspects:
        parser.fail(f"it needs over {MEMORY_BYTES >> 20} MiB of memory")
    suspects.add(parser)
