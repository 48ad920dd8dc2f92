"""Which sequence owns each row of a step."""

import numpy as np

from logitsmith.kernels.layout import NONE
from logitsmith.sampler.sequence import Sequence


class RowLayout:
    """It depends only on the sequences and their slots, so it serves step after step while the batch is unchanged."""

    def __init__(self, sequences: list[Sequence]) -> None:
        self.sequences = sequences  # one for each row
        self.request_ids = [each.id for each in sequences]
        slots = [each.slot for each in sequences]
        self.slots = np.array(slots, np.int64)  # NONE where the sequence has failed
        self.failures = {row: each.error for row, each in enumerate(sequences) if each.error} if NONE in slots else {}
        self.logprobs = max([each.plan.logprobs for each in sequences], default=NONE)
        others = [row for row, each in enumerate(sequences) if not each.is_plain]
        self.sparse_rows = [row for row in others if sequences[row].sparse]
        self.dense_rows = [row for row in others if sequences[row].dense]
        self.explained_rows = [row for row in others if sequences[row].plan.is_explained]
