"""The kernel's entry point: each thread takes rows, and carries each through every stage while it is in cache."""

import math
from typing import Any

import numba
from numba import types

from logitsmith.kernels.cpu import edits, report
from logitsmith.kernels.cpu.compiler import entry_point, inlined, source_digest
from logitsmith.kernels.cpu.draw import argmax, draw, uniform
from logitsmith.kernels.cpu.job import JOB, SAMPLE
from logitsmith.kernels.cpu.memory import (
    Slot,
    address_of,
    doubles,
    floats,
    ints,
    longs,
    move,
    record_reader,
    take_ticket,
)
from logitsmith.kernels.cpu.row import FLOAT32, STALE, Row, attach, clone, peak_of, row_at
from logitsmith.kernels.cpu.truncation import after_invariants, before_invariants, keep_best, reach_of
from logitsmith.kernels.cpu.weights import FIRST_DEPTH, LOG2_E, UNIT_SCALE, scale_of, scan
from logitsmith.kernels.layout import EXTRA, NONE, RAW_STATS, SLOT, Mode, Stage, Status, Value
from logitsmith.kernels.rng import DRAW_LANE

_job, _slot, _extra = record_reader(JOB), record_reader(SLOT), record_reader(EXTRA)
_VALUES = len(Value)
_CACHED_BYTES = 2**24  # a larger export would have left the cache before anyone reads it


@inlined
def _fixed_temperature(slot: Slot) -> float:
    return float(slot.temperature) if slot.temperature > 0 else 1.0


@inlined
def _early_scales(slot: Slot, observes: bool, draws: bool) -> tuple[float, float, float]:
    """The arguments of `scan`: the sums that will be needed are best taken as the row streams in.

    Only speed rests on it. The reach means nothing if the scale is STALE.
    """
    mode = slot.logprobs_mode if observes and slot.logprobs != NONE else NONE
    stats = slot.stats if observes else 0
    narrows = slot.top_k > 0 or slot.min_p > 0 or slot.top_n_sigma > 0
    draws = draws and slot.temperature > 0
    scale, moment_scale = STALE, UNIT_SCALE if stats or (draws and slot.dynatemp_range > 0) else STALE
    own_scale = scale_of(_fixed_temperature(slot))
    if draws and not narrows and slot.dynatemp_range == 0:
        first_scale = UNIT_SCALE if slot.temperature_last else own_scale
        if (slot.typical_p < 1 or slot.eta_cutoff > 0) and slot.top_p == 1 and not stats:
            moment_scale = first_scale
        else:
            scale = first_scale
    needs_total = slot.xtc_probability > 0 or slot.observed != 0 or mode == Mode.PROCESSED.value
    cuts_first = slot.top_p < 1 or slot.epsilon_cutoff > 0  # and these make do with bounds on the total
    reach = math.inf if needs_total and not cuts_first else FIRST_DEPTH * LOG2_E / scale
    if stats == 1 or mode == Mode.TEMPERATURE.value:
        scale, reach = own_scale, math.inf
    elif mode == Mode.RAW.value and scale in (STALE, UNIT_SCALE):
        scale, reach = UNIT_SCALE, math.inf
    elif mode == Mode.RAW.value:
        moment_scale = UNIT_SCALE
    return scale, moment_scale, reach


@inlined
def _entries_come_last(job: Any, number: int) -> bool:
    """Whether no processor has a say between the slot's entries and the truncation."""
    edited = job.extras != 0 and _extra(job.extras, number).edit_start < _extra(job.extras, number).edit_end
    return bool(job.stage != Stage.EDITED.value and job.stage != Stage.SCALED.value and not edited)


@inlined
def _edit(job: Any, number: int, slot: Slot, row: Row) -> None:
    words, may_stop = (job.vocab_size + 31) // 32, slot.position >= slot.min_tokens
    if slot.mask != NONE:
        edits.apply_mask(row, job.slot_masks + slot.mask * words * 4, words)
    if job.extras and _extra(job.extras, number).mask != NONE:
        edits.apply_mask(row, job.masks + _extra(job.extras, number).mask * words * 4, words)
    if slot.length:
        least, reach = -math.inf, reach_of(slot)
        if reach < math.inf and may_stop and _entries_come_last(job, number):
            least = edits.drop_hopeless(row, slot, job.entries, reach)
        edits.apply_entries(row, slot, job.entries, least)
    if job.extras:
        extra = _extra(job.extras, number)
        edits.apply_edits(row, ints(job.edit_tokens), floats(job.edit_values), extra.edit_start, extra.edit_end)
        may_stop = may_stop or extra.may_stop != 0
    edits.refresh(row)
    if not may_stop:
        edits.hold_back_stops(row, slot, job.entries)


@inlined
def _load(job: Any, number: int, slot: Slot, stage: int, raw: Row, row: Row) -> bool:
    """Fill `row` with the edited logits, and `raw` with the caller's if need be. False if those are not finite."""
    observes = job.stage == SAMPLE and (slot.stats != 0 or slot.logprobs != NONE)
    resumes = stage != Stage.RAW.value
    if observes or not resumes:
        masked = job.extras != 0 and _extra(job.extras, number).mask != NONE
        draws = job.stage != Stage.EDITED.value and not resumes and not masked
        scale, moment_scale, reach = _early_scales(slot, observes, draws)
        first = raw if observes else row
        attach(first, job.logits + number * job.stride, job.dtype, job.vocab_size)
        if not scan(first, scale, moment_scale, reach):
            return False
    if resumes:
        source, words = _extra(job.extras, number).source, (job.vocab_size + 31) // 32
        attach(row, job.processed + source * job.vocab_size * 4, FLOAT32, job.vocab_size)
        if job.processed_masks:
            edits.apply_mask(row, job.processed_masks + source * words * 4, words)
        draws = stage == Stage.EDITED.value and job.stage != Stage.EDITED.value
        scale, moment_scale, reach = _early_scales(slot, False, draws)
        return scan(row, scale, moment_scale, reach)
    if observes:
        clone(raw, row)
    _edit(job, number, slot, row)
    return True


@inlined
def _finish(job: Any, number: int, slot: Slot, raw: Row, row: Row, temperature: float) -> None:
    token = argmax(row) if slot.temperature == 0 else draw(row, scale_of(temperature), uniform(slot, DRAW_LANE))
    longs(job.tokens)[number] = token
    values = doubles(job.values + number * _VALUES * 8)
    if slot.observed:
        report.sampled_logprob(row, temperature, token, values)
    if slot.stats:
        report.statistics(raw, 1.0 if slot.stats == RAW_STATS else _fixed_temperature(slot), token, values)
    if slot.logprobs != NONE:
        if slot.logprobs_mode != Mode.PROCESSED.value:
            row, temperature = raw, 1.0 if slot.logprobs_mode == Mode.RAW.value else _fixed_temperature(slot)
        tokens, top = longs(job.top_tokens + number * job.top * 8), doubles(job.top_logprobs + number * job.top * 8)
        report.logprobs(row, temperature, token, min(slot.logprobs, job.top), values, tokens, top)


@inlined
def _run(job: Any, index: int, raw: Row, row: Row) -> int:
    number = index if job.stage == SAMPLE else longs(job.which)[index]
    if longs(job.slots)[number] == NONE:
        return Status.SKIPPED.value
    slot = _slot(job.slot_table, longs(job.slots)[number])
    stage = _extra(job.extras, number).stage if job.extras else Stage.RAW.value
    if not _load(job, number, slot, stage, raw, row):
        return Status.NOT_FINITE.value
    if peak_of(row) == -math.inf:
        return Status.EMPTY.value

    temperature, to_the_end = 1.0, job.stage == SAMPLE or job.stage >= Stage.TRUNCATED.value
    if slot.temperature == 0:
        # `argmax` needs no cut, but whatever describes the final distribution does.
        if to_the_end and (job.stage != SAMPLE or slot.observed or slot.logprobs_mode == Mode.PROCESSED.value):
            keep_best(row)
    elif job.stage != Stage.EDITED.value and stage != Stage.TRUNCATED.value:
        if stage != Stage.SCALED.value:
            temperature = before_invariants(row, slot)
        if to_the_end:
            temperature = after_invariants(row, slot, temperature)

    if job.stage == SAMPLE:
        _finish(job, number, slot, raw, row, temperature)
    else:
        size, mask_bytes = job.vocab_size, (job.vocab_size + 31) // 32 * 4
        output, past_cache = floats(job.exported + index * size * 4), job.count * size * 4 > _CACHED_BYTES
        report.export(row, temperature, job.stage == Stage.FINAL.value, output, size, past_cache)
        move(job.exported_masks + index * mask_bytes, address_of(row.keys), mask_bytes)
    return Status.OK.value


@inlined
def _clear_results(job: Any, number: int) -> None:
    longs(job.tokens)[number] = NONE
    for index in range(number * _VALUES, (number + 1) * _VALUES):
        doubles(job.values)[index] = math.nan
    for index in range(number * job.top, (number + 1) * job.top):
        longs(job.top_tokens)[index], doubles(job.top_logprobs)[index] = NONE, -math.inf


def _build() -> Any:
    digest = source_digest()

    def work(address: int) -> None:
        _ = digest
        job, next_row, next_thread = _job(address, 0), longs(address), longs(address + 8)
        index = take_ticket(next_row)
        if index >= job.count:
            return
        memory = job.workspace + take_ticket(next_thread) * 2 * job.row_bytes
        raw, row = row_at(memory, job.vocab_size), row_at(memory + job.row_bytes, job.vocab_size)
        while index < job.count:
            if job.stage == SAMPLE:
                _clear_results(job, index)
            longs(job.status)[index] = _run(job, index, raw, row)
            index = take_ticket(next_row)

    notice = "logitsmith: compiling the CPU kernel. This takes about 20 seconds, and happens once."
    return entry_point(numba.cfunc, types.void(types.int64), work, notice=notice)


work = _build()
