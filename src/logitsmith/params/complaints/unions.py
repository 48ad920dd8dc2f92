"""pydantic complains once for each branch of a union. The sender meant one branch, and is told only of that."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby
from typing import Any

from logitsmith.params.complaints.paths import Branch
from logitsmith.params.complaints.wording import MUST_BE, Complaint


def without_branches(complaints: Iterable[Complaint]) -> Iterator[Complaint]:
    """Each union's complaints, as those of the branch that the value is nearest to. No path keeps a `Branch`."""
    for union, group in groupby(complaints, key=_outermost_union):
        if union is None:
            yield from group
        else:
            yield from _of_nearest_branch(_by_branch(group, len(union)), len(union))


def _outermost_union(complaint: Complaint) -> tuple[Any, ...] | None:
    return next((complaint.path[:at] for at, step in enumerate(complaint.path) if isinstance(step, Branch)), None)


def _by_branch(complaints: Iterable[Complaint], depth: int) -> list[list[Complaint]]:
    """`depth` is the length of the union's path."""
    branches = []
    for _, group in groupby(complaints, key=lambda complaint: complaint.path[depth]):
        unlabelled = (replace(each, path=each.path[:depth] + each.path[depth + 1 :]) for each in group)
        branches.append(list(without_branches(unlabelled)))
    return branches


def _of_nearest_branch(branches: list[list[Complaint]], depth: int) -> list[Complaint]:
    least = min(_distance(branch, depth) for branch in branches)
    nearest = [branch for branch in branches if _distance(branch, depth) == least]
    by_path: dict[tuple[Any, ...], list[Complaint]] = {}
    for branch in nearest:
        for complaint in branch:
            by_path.setdefault(complaint.path, []).append(complaint)
    return [_merged(by_path[complaint.path]) for complaint in min(nearest, key=len)]


def _distance(branch: list[Complaint], depth: int) -> tuple[bool, int, bool]:
    """A branch is near if it finds fault only with parts of the value, knows the value's keys, and has its tag."""
    of_fields = [complaint for complaint in branch if len(complaint.path) == depth + 1]
    return (
        all(len(complaint.path) == depth for complaint in branch),
        sum(complaint.type == "extra_forbidden" for complaint in of_fields),
        any(complaint.is_wrong_choice for complaint in of_fields),
    )


def _merged(complaints: list[Complaint]) -> Complaint:
    """What several branches say of one value. A number that is too large is not told that it could be a list."""
    if not all(each.is_wrong_kind or each.is_wrong_choice for each in complaints):
        complaints = [each for each in complaints if not each.is_wrong_kind]
    for each in complaints:
        if not each.rules[0].startswith(MUST_BE):
            return each
    rules = dict.fromkeys(rule for each in complaints for rule in each.rules)
    if "must be a number" in rules:
        rules.pop("must be a whole number", None)
    return replace(complaints[0], rules=tuple(rules))
