"""The rows of one call of `verify`: which sequence owns each, and which draft it tests."""

from collections.abc import Mapping
from typing import Any

from logitsmith.params.errors import brief
from logitsmith.sampler.arguments import token_array, token_list
from logitsmith.sampler.sequence import Sequence


class DraftRows:
    """A sequence owns one row for each of its drafts, and then a last row. Bad drafts are refused here."""

    def __init__(self, sequences: list[Sequence], drafts: Mapping[Any, Any], vocab_size: int) -> None:
        self.sequences = sequences
        self.first_rows: list[int] = []  # by sequence
        self.owners: list[Sequence] = []  # by row
        given: list[Any] = []  # end to end, so that one check serves every request
        for sequence in sequences:
            own = drafts.get(sequence.id, ())
            if type(own) not in (list, tuple):
                own = token_list(own, vocab_size, "drafts")
            self.first_rows.append(len(self.owners))
            self.owners += [sequence] * (len(own) + 1)
            given += own
        if absent := drafts.keys() - {each.id for each in sequences}:
            raise ValueError(f"request {brief(absent.pop())} has drafts but is not in the step")
        # By row: the draft that its token must equal for the next row to count. A last row has None.
        self.drafts: list[int | None] = list(token_array(given, vocab_size, "drafts"))
        for end in (*self.first_rows, len(self.owners))[1:]:
            self.drafts.insert(end - 1, None)
