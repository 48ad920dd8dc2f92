"""Tells batch processors of a step's rows, in the updates that vLLM would send."""

import copy
import weakref
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch

from logitsmith.batch import BatchProcessor, BatchUpdate, PersistentBatch
from logitsmith.batch.alias.hints import import_hint
from logitsmith.batch.engine_config import VllmConfig
from logitsmith.batch.vllm_types import derives_from_vllm, vllm_params, vllm_update
from logitsmith.contracts import Vocabulary
from logitsmith.params import SamplingParams
from logitsmith.params.errors import one_line
from logitsmith.params.frozen import thawed
from logitsmith.sampler.failures import failure_in
from logitsmith.sampler.pipeline.inputs import StepInputs
from logitsmith.sampler.sequence import Sequence
from logitsmith.sampler.v1.lazy_logits import LazyLogitsLender

FIRST_CAPACITY = 256  # `max_num_seqs`; a larger step rebuilds the processors with more
_BLANK = SamplingParams()


class _LiveOutput(list[int]):
    """The output list that the protocol promises to keep extending. We do so only while a processor holds it."""

    __slots__ = ("__weakref__", "tokens")
    tokens: Any  # the same tokens as an array, which compares with the sequence's own far faster

    def extend_to(self, sequence: Sequence) -> bool:
        """Append the new tokens. False if the sequence has since been rewound."""
        new = sequence.output[len(self.tokens) :]
        self.tokens += new
        self.extend(new)
        return bool(self.tokens == sequence.output)


def _with_vllm_fields(params: SamplingParams, sequence: Sequence) -> SamplingParams:
    """An equal copy, with the attributes that vLLM derives for its own parameters."""
    eos, extended = sequence.plan.vocabulary.eos_token_ids, copy.copy(params)
    vars(extended)["eos_token_id"] = eos[0] if eos and not params.ignore_eos else None
    vars(extended)["all_stop_token_ids"] = {*eos, *params.stop_token_ids}
    vars(extended)["extra_args"] = thawed(params.extra_args)  # a class written for vLLM may change these as it reads
    return extended


class BatchDriver:
    """Rows are the step's rows: a sequence that is absent from a step is removed, and later added again.

    An instance that has raised cannot be trusted, so the next step builds another and adds every row to it.
    """

    def __init__(
        self, processors: Iterable[type[BatchProcessor]], vocabulary: Vocabulary, device: torch.device
    ) -> None:
        self.classes = list(processors)
        self._vocabulary, self._device, self._capacity = vocabulary, device, FIRST_CAPACITY
        self.lazy_logits = LazyLogitsLender()
        self._batch = PersistentBatch()
        self._rows: list[Sequence] = []  # those of the last step
        self._failed: set[Sequence] = set()  # shown as plain requests, since their parameters may be the cause
        self._just_added: dict[Sequence, int] = {}  # the last step's new rows, with the lengths of their outputs
        self._outputs: dict[Sequence, weakref.ref[_LiveOutput]] = {}
        self.has_extra_args = False  # whether any row has, which is how a request asks for a batch processor
        self._instances: dict[type[BatchProcessor], BatchProcessor] = {}
        self.is_invariant: dict[type[BatchProcessor], bool] = {}
        for processor in self.classes:
            try:
                self.is_invariant[processor] = bool(self._build(processor).is_argmax_invariant())
            except Exception as error:
                cause = f"{type(error).__name__}: {one_line(error)}{import_hint(error)}"
                raise ValueError(f"cannot start the processor {processor.__name__}: {cause}") from error

    def apply(self, processor: type[BatchProcessor], logits: torch.Tensor) -> torch.Tensor:
        try:
            return self._instances[processor].apply(logits)
        except BaseException:
            self._instances.pop(processor, None)
            raise

    def update(self, inputs: StepInputs) -> None:
        if not self.classes:
            return
        try:
            self._update(inputs)
        except BaseException:  # an interrupt: some instances may have missed the update, so all start again
            self._instances, self._batch, self._rows, self._outputs = {}, PersistentBatch(), [], {}
            raise

    def _update(self, inputs: StepInputs) -> None:
        if len(inputs.layout.owners) > self._capacity:
            self._capacity = 1 << (len(inputs.layout.owners) - 1).bit_length()
            self._instances.clear()
        update = self._changes(inputs)
        for processor in self.classes:
            try:
                if processor in self._instances:
                    self._instances[processor].update_state(self._restated(processor, update))
                else:
                    self._build(processor).update_state(self._restated(processor, self._add_all()))
            except Exception as error:
                self._instances.pop(processor, None)
                fail_all(inputs, processor, error)

    def _build(self, processor: type[BatchProcessor]) -> BatchProcessor:
        config = VllmConfig(self._vocabulary, self._device, self._capacity)
        instance = self._instances[processor] = processor(config, self._device, False)
        return instance

    def _restated(self, processor: type[BatchProcessor], update: BatchUpdate | None) -> Any:
        if update is None or not derives_from_vllm(processor):
            return update
        return vllm_update(update, partial(vllm_params, eos_token_ids=self._vocabulary.eos_token_ids))

    def _changes(self, inputs: StepInputs) -> BatchUpdate | None:
        """How the rows differ from the last step's. One that failed, revived or was rewound is removed and added."""
        sequences = inputs.layout.owners
        failed = {sequences[row] for row in inputs.layout.failures}
        stale = failed ^ self._failed
        if self._outputs:
            stale |= self._extend_outputs()
        if self._just_added:
            # If a first step was thrown away, adding again undoes what `apply` did to the state, and loses nothing.
            stale |= {each for each, length in self._just_added.items() if len(each.output) == length} - failed
            self._just_added = {}
        if not stale and sequences == self._rows:
            return None
        for sequence in stale.intersection(self._rows) | {*self._rows}.difference(sequences):
            self._batch.remove(sequence)
            self._outputs.pop(sequence, None)
        self._rows, self._failed = sequences, failed
        self.has_extra_args = any(sequence.params.extra_args for sequence in sequences)
        return self._arrange()

    def _extend_outputs(self) -> set[Sequence]:
        """Extend the output lists that processors hold. Returns the sequences that have been rewound instead."""
        held = {sequence: output for sequence, ref in self._outputs.items() if (output := ref()) is not None}
        if len(held) < len(self._outputs):
            self._outputs = {sequence: self._outputs[sequence] for sequence in held}
        return {sequence for sequence, output in held.items() if not output.extend_to(sequence)}

    def _arrange(self) -> BatchUpdate | None:
        for sequence in self._rows:
            if sequence not in self._batch:
                self._batch.add(sequence, *self._request(sequence))
                self._just_added[sequence] = len(sequence.output)
        self._batch.condense()
        for row, sequence in enumerate(self._rows):
            self._batch.swap(row, self._batch.row_of(sequence))
        return self._batch.take_update()

    def _request(self, sequence: Sequence) -> tuple[SamplingParams, list[int], list[int]]:
        output = self._outputs[sequence]() if sequence in self._outputs else None
        if output is None:
            output = _LiveOutput(sequence.output)
            output.tokens, self._outputs[sequence] = sequence.output[:], weakref.ref(output)
        params = _with_vllm_fields(_BLANK if sequence.error else sequence.params, sequence)
        return params, sequence.prompt.tolist(), output

    def _add_all(self) -> BatchUpdate:
        added = [(row, *self._request(sequence)) for row, sequence in enumerate(self._rows)]
        return BatchUpdate(len(added), [], added, [])


def fail_all(inputs: StepInputs, processor: type[BatchProcessor], error: Exception) -> None:
    """A batch processor owns the whole batch, so its exception ends every row that had not ended already."""
    failure = failure_in(processor.__name__, error)
    for row in range(len(inputs.layout.owners)):
        inputs.fail(row, inputs.failures.get(row, failure))
