"""Runs the sparse processors, and puts their edits where the kernel reads them."""

from collections import defaultdict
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
    if grouped := [sequences[row] for row in inputs.layout.grouped_rows if slots[row] != NONE]:
        _call_before_edits(grouped, len(set(sequences)))  # a sequence with drafts owns several rows
    edits = StepEdits(logits.shape[1])
    inputs.edits = dict.fromkeys(rows, edits)
    starts, ends = [0] * len(slots), [0] * len(slots)
    for row in rows:
        notes: Notes = {}
        try:
            starts[row], ends[row] = edits.run(row, sequences[row].sparse, notes)
        except RowFailure as failure:
            inputs.fail(row, failure)
        if notes:
            inputs.notes[row] = notes
    if biases := edits.bias_arrays():
        extras = inputs.rows.with_extras()
        extras["edit_start"], extras["edit_end"] = starts, ends
        inputs.rows.edit_tokens, inputs.rows.edit_values = biases
    _store_masks(logits, inputs, edits)
    for row, asked in edits.settings.items():
        if row not in inputs.failures:
            for _, settings in asked:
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
    """Each row's one mask for this step: a forced token, or else a preferred one, or else what all its masks allow."""
    masks = edits.joint_masks()
    for row in edits.rows_naming_a_token():
        try:
            if row not in inputs.failures and (token := _only_token(logits, inputs, edits, row)) is not None:
                masks[row] = bitmask.only(token, logits.shape[1])
        except RowFailure as failure:
            inputs.fail(row, failure)
    if masks:
        distinct = {id(mask): mask for mask in masks.values()}  # a grammar gives many rows the same one
        places = {key: place for place, key in enumerate(distinct)}
        inputs.rows.with_extras()["mask"][list(masks)] = [places[id(mask)] for mask in masks.values()]
        inputs.rows.masks = np.array(list(distinct.values()))


def _only_token(logits: torch.Tensor, inputs: StepInputs, edits: StepEdits, row: int) -> int | None:
    sequence, asked = inputs.layout.owners[row], edits.of_row(row)
    if asked.forced:
        return masking.forced_token(sequence.plan, asked)
    for token in masking.preferred_tokens(sequence, asked):
        if logits[row, token] != -np.inf:  # the host may have masked it; off the CPU, reading this waits
            return token
    return None
