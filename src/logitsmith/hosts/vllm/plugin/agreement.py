"""Keeps ranks in step where vLLM draws. A row that one rank ended alone would give the model two different tokens."""

from typing import NamedTuple

from logitsmith.hosts.vllm.ranks import Ranks

_COMPARED_TOKENS = 32  # at an output's end; more than a step can add, with its drafts


class RowFindings(NamedTuple):
    """What one rank knows of a call's rows, or what all of them do."""

    failed: set[int]
    job_tokens: dict[int, int]  # for the rows of a search
    is_out_of_memory: bool = False


def agree(ranks: Ranks, rows: int, own: RowFindings, outputs: dict[int, list[int]]) -> tuple[RowFindings, set[int]]:
    """Any rank's failures with the first rank's job tokens, and the rows whose `outputs` differ between ranks."""
    digests = {row: hash((len(output), *output[-_COMPARED_TOKENS:])) >> 1 for row, output in outputs.items()}
    job_tokens = own.job_tokens if ranks.is_first else {}
    table = [
        [row in own.failed, own.is_out_of_memory, job_tokens.get(row, 0), digests.get(row, 0), -digests.get(row, 0)]
        for row in range(rows)
    ]
    failed, out_of_memory, tokens, highest, negated_lowest = zip(*ranks.largest(table), strict=True)
    agreed = RowFindings(
        {row for row in range(rows) if failed[row]}, {row: tokens[row] for row in own.job_tokens}, any(out_of_memory)
    )
    return agreed, {row for row in outputs if highest[row] != -negated_lowest[row]}
