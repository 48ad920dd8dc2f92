"""Runs the sparse processors, and puts their edits where the kernel reads them."""

from collections import defaultdict
from functools import reduce
from typing import Any

import numpy as np
import torch

from logitsmith.kernels import bitmask
from logitsmith.kernels.layout import NONE
from logitsmith.kernels.state import State
from logitsmith.processors.field_processor import GroupedProcessor
from logitsmith.sampler.admission.plan import slot_settings
from logitsmith.sampler.failures import RowFailure, logger
from logitsmith.sampler.instance import Notes
from logitsmith.sampler.pipeline import masking
from logitsmith.sampler.pipeline.edits import StepEdits
from logitsmith.sampler.pipeline.inputs import StepInputs
from logitsmith.sampler.sequence import Sequence


def collect_edits(logits: torch.Tensor, state: State, inputs: StepInputs) -> None:
    state.end_overrides()  # only a row that comes here can have had any, so other steps need not look
    sequences, slots = inputs.layout.owners, inputs.rows.slots.tolist()
    rows = [row for row in inputs.layout.sparse_rows if slots[row] != NONE]
    if grouped := [sequences[row] for row in rows if sequences[row].plan.has_grouped_processor]:
        _call_before_edits(grouped, len(set(sequences)))  # a sequence with drafts owns several rows
    edits = StepEdits(logits.shape[1])
    inputs.edits = dict.fromkeys(rows, edits)
    for row in rows:
        notes: Notes = {}
        try:
            edits.run(row, sequences[row].sparse, notes)
        except RowFailure as failure:
            inputs.fail(row, failure)
        if notes:
            inputs.notes[row] = notes
    if edits.bounds[-1] > 0:  # some row has a bias or a ban
        extras, index, bounds = inputs.rows.with_extras(), np.array(rows), np.array(edits.bounds)
        extras["edit_start"][index], extras["edit_end"][index] = bounds[:-1], bounds[1:]
        inputs.rows.edit_tokens, inputs.rows.edit_values = edits.bias_arrays()
    _store_masks(logits, inputs, edits)
    for row, asked in edits.restricted.items():
        if asked.settings and row not in inputs.failures:
            settings = {name: value for _, given in asked.settings for name, value in given.items()}
            state.override(slots[row], slot_settings(settings, state.vocab_size))


def _call_before_edits(sequences: list[Sequence], batch_size: int) -> None:
    groups: dict[type[GroupedProcessor], list[Any]] = defaultdict(list)
    for sequence in sequences:
        for instance in sequence.sparse:
            if issubclass(instance.cls, GroupedProcessor):
                groups[instance.cls].append(instance.processor)
    for cls, processors in groups.items():
        try:
            cls.before_edits(processors, batch_size)
        except Exception:  # the call only saves time: each `edit` now does its own work, and fails alone
            logger.debug("%s could not edit rows together", cls.name, exc_info=True)


def _store_masks(logits: torch.Tensor, inputs: StepInputs, edits: StepEdits) -> None:
    masks: dict[int, bitmask.Mask] = {}
    for row in edits.restricted:
        try:
            if row not in inputs.failures and (mask := _mask(logits, inputs, edits, row)) is not None:
                masks[row] = mask
        except RowFailure as failure:
            inputs.fail(row, failure)
    if masks:
        inputs.rows.with_extras()["mask"][list(masks)] = range(len(masks))
        inputs.rows.masks = np.array(list(masks.values()))


def _mask(logits: torch.Tensor, inputs: StepInputs, edits: StepEdits, row: int) -> bitmask.Mask | None:
    """The row's one mask for this step: a forced token, or else a preferred one, or else what all its masks allow."""
    sequence, asked = inputs.layout.owners[row], edits.restricted[row]
    if asked.forced:
        return bitmask.only(masking.forced_token(sequence.plan, edits.of_row(row)), logits.shape[1])
    if asked.preferred:
        for token in masking.preferred_tokens(sequence, edits.of_row(row)):
            if logits[row, token] != -np.inf:  # the host may have masked it; off the CPU, reading this waits
                return bitmask.only(token, logits.shape[1])
    return reduce(np.bitwise_and, (mask for _, mask in asked.masks)) if asked.masks else None
