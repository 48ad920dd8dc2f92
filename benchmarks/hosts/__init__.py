"""Tokens a second through each host with top-p and with DRY, beside that host's own sampler.

Run each module in its host's environment, as in `.venv-mlx/bin/python -m benchmarks.hosts.mlx`.
"""

import argparse
from collections.abc import Callable

from benchmarks.common import TOP_P, parser_with, print_table
from benchmarks.end_to_end import median_speeds
from logitsmith.bench.rows import MODEL

DRY = {"dry_multiplier": 0.8}
OURS = {"logitsmith, top-p": TOP_P, "logitsmith, top-p and DRY": TOP_P | DRY}
OWN, OWN_WITH_DRY = "Own, top-p", "Own, top-p and DRY"

Run = Callable[[int], int]  # given the tokens to generate for each request, it returns how many it did for all


def arguments(description: str, requests: int = 32, tokens: int = 32, rounds: int = 3) -> argparse.Namespace:
    return parser_with(description, model=MODEL, requests=requests, tokens=tokens, rounds=rounds).parse_args()


def compare(host: str, args: argparse.Namespace, runs: dict[str, Run]) -> None:
    """A host that has no DRY of its own is compared with its top-p alone."""
    speeds = median_speeds(runs, args.tokens, args.rounds)
    row = [host, str(args.requests)]
    for own, ours in zip((OWN, OWN_WITH_DRY), OURS, strict=True):
        baseline = speeds.get(own, speeds[OWN])
        row += [f"{baseline:.3g}" if own in speeds else "", f"{speeds[ours]:.3g}", f"{speeds[ours] / baseline:.2f}"]
    headings = ["Host", "Requests", "Top-p: own", "logitsmith", "Times", "With DRY: own", "logitsmith", "Times"]
    print_table(f"{args.model}, {args.tokens} tokens each, median of {args.rounds} rounds", headings, [row])
