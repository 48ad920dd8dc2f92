"""The record through which Python hands one launch to the kernel's threads."""

import numpy as np

SAMPLE = -1  # as a stage: draw tokens, rather than export rows

# Addresses are 0 where there is no array. The order is that in which `CpuBackend` packs the fields.
JOB = np.dtype(
    [
        (name, "i8")
        for name in (
            "next_row",  # counters from which threads take work, and then a workspace
            "next_thread",
            "count",
            "stage",
            "workspace",
            "row_bytes",  # each thread has two rows' worth
            # the logits
            "logits",
            "stride",  # bytes
            "dtype",
            "vocab_size",
            # State
            "slot_table",
            "entries",
            "slot_masks",
            # Rows
            "slots",
            "extras",
            "edit_tokens",
            "edit_values",
            "masks",
            "processed",
            "processed_masks",
            # results
            "status",
            "tokens",
            "values",
            "top",
            "top_tokens",
            "top_logprobs",
            "which",
            "exported",
            "exported_masks",
        )
    ]
)
