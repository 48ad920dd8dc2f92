"""Which sequence owns each row of a step."""

import numpy as np

from logitsmith.kernels.backend import Rows
from logitsmith.kernels.layout import NONE
from logitsmith.params.finishing import finishes_in_budget
from logitsmith.sampler.sequence import Sequence


class RowLayout:
    """It depends only on the sequences and their slots, so it serves step after step while the batch is unchanged."""

    def __init__(self, owners: list[Sequence]) -> None:
        self.owners = owners  # each row's sequence; one with drafts owns several rows in a run
        self.request_ids = [each.id for each in owners]
        slots = [each.slot for each in owners]
        self.slots = np.array(slots, np.int64)  # NONE where the sequence has failed
        self.failures = {row: each.error for row, each in enumerate(owners) if each.error} if NONE in slots else {}
        self.max_logprobs = max([each.plan.logprobs for each in owners], default=NONE)
        self.rows = Rows(self.slots, self.max_logprobs)  # all that the kernel needs, if no processor takes part
        others = [row for row, each in enumerate(owners) if not each.is_kernel_only]
        self.is_kernel_only = not others and not self.failures
        self.sparse_rows = [row for row in others if owners[row].sparse]
        self.grouped_rows = [row for row in self.sparse_rows if owners[row].plan.has_grouped_processor]
        self.dense_rows = [row for row in others if owners[row].dense]
        self.explained_rows = [row for row in others if owners[row].plan.is_explained]
        self.observed_rows = [row for row in others if owners[row].observers]
        self.observed_top_rows = [row for row in self.observed_rows if owners[row].observed_top > 0]
        self.finishing_rows = [row for row in self.observed_rows if finishes_in_budget(owners[row].params)]
        self.hidden_stats_rows = [row for row in self.observed_rows if owners[row].has_hidden_stats]
        self.sampling_mask_rows = [row for row in others if owners[row].params.return_sampling_mask]
        self.has_work_after_draw = bool(self.explained_rows or self.observed_rows or self.sampling_mask_rows)
