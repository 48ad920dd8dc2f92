"""`Sampler`: from a batch of logits to its next tokens, in anyone's decode loop."""

import contextlib
import importlib
import operator
from collections import abc
from collections.abc import Hashable, Iterable, Mapping
from concurrent.futures import Future
from types import MappingProxyType
from typing import Any, Literal

import numpy as np
import torch

from logitsmith.contracts import Processor, TokenDetail, Vocabulary
from logitsmith.contracts.detail import packed_top
from logitsmith.contracts.history import common_length
from logitsmith.contracts.vocabulary import known_tokens
from logitsmith.kernels import bitmask
from logitsmith.kernels.backend import DTYPES
from logitsmith.kernels.devices import make_backend
from logitsmith.kernels.layout import NONE, Stage
from logitsmith.kernels.portable import scoring
from logitsmith.kernels.state import State
from logitsmith.params import SamplingParams
from logitsmith.params.errors import brief
from logitsmith.registry.registry import Registry
from logitsmith.sampler.admission.admission import Admission
from logitsmith.sampler.arguments import Logits, checked_logits, token_array, token_list
from logitsmith.sampler.forced import forced_tokens
from logitsmith.sampler.observations import SavedObservations
from logitsmith.sampler.observers.telemetry import TelemetryObserver
from logitsmith.sampler.pipeline.commit import UndoOnInterrupt, commit_lists
from logitsmith.sampler.pipeline.dense import DenseProcessors
from logitsmith.sampler.pipeline.draft_probs import checked_draft_probs
from logitsmith.sampler.pipeline.draft_rows import DraftRows
from logitsmith.sampler.pipeline.drafts import Drafts
from logitsmith.sampler.pipeline.pipeline import Pipeline
from logitsmith.sampler.pipeline.verify import Verifier
from logitsmith.sampler.random_stream import RandomStream
from logitsmith.sampler.sequence import Sequence
from logitsmith.sampler.snapshot import Snapshot, saved_state
from logitsmith.sampler.step import Processed, Step
from logitsmith.sampler.verified import Verified
from logitsmith.sampler.warm_up import take_first_steps
from logitsmith.telemetry import Receipt, Telemetry

DraftIds = Mapping[Any, abc.Sequence[int]] | None  # the draft tokens of each request that has some
_DEFAULTS = SamplingParams()
_ONE_ROW_EACH = "drafts cannot be used with a BatchProcessor, which knows one row for each request"


class Sampler:
    """Holds each sequence's sampling state from `add` to `remove`, and samples any subset of them in any order.

    It never ends a sequence: stopping is the caller's job. One thread at a time may use it, but any may `prepare`.
    """

    def __init__(
        self,
        vocab_size: int,
        *,
        eos_token_ids: Iterable[int] | int | None = (),
        tokenizer: Any = None,
        processors: Iterable[Any] | Registry = (),
        device: str | torch.device = "cpu",
        seed: int | None = None,
        backend: Literal["cpu", "portable", "triton"] | None = None,
        telemetry: Telemetry | None = None,
    ) -> None:
        if not isinstance(telemetry, Telemetry | None):
            raise TypeError(f"telemetry must be a Telemetry, as in Telemetry(sink), got {type(telemetry).__name__}")
        self.telemetry = telemetry
        self.vocabulary = Vocabulary(operator.index(vocab_size), eos_token_ids=eos_token_ids, tokenizer=tokenizer)
        self._device, self._backend_name = torch.device(device), backend
        self._device_type = self._device.type  # torch makes the string anew each time, which shows in a small step
        known = known_tokens(self.vocabulary)
        self._state = State(self.vocabulary.size, None if known is None else bitmask.pack(known))
        self._registry = processors if isinstance(processors, Registry) else Registry(processors)
        self._backend = make_backend(backend, self._device)
        self._admission = Admission(self.vocabulary, self._registry, self._state, seed, has_telemetry=bool(telemetry))
        self._dense = DenseProcessors(self._registry, self.vocabulary, self._backend, self._state, self._device)
        self._observer = TelemetryObserver(telemetry)
        self._pipeline = Pipeline(
            self.vocabulary, self._backend, self._state, self._dense, self._observer, self._device
        )
        self._verifier = Verifier(self._pipeline, self._backend, self._state, self._observer)
        self._sequences: dict[Hashable, Sequence] = {}

    def __len__(self) -> int:
        return len(self._sequences)

    def __bool__(self) -> bool:
        return True  # also when empty

    def __contains__(self, request_id: Hashable) -> bool:
        return request_id in self._sequences

    @property
    def processors(self) -> Mapping[str, type[Processor]]:
        """The processors that a request may name."""
        return MappingProxyType(self._registry.by_name)

    @property
    def max_rows_at_once(self) -> int:
        """How many rows a host should copy, or give to `process`, at a time, to keep a device's memory bounded.

        There is no limit on a CPU, or with a batch processor, which must see all the rows in one call.
        """
        return self._pipeline.max_rows_at_once

    def warm_up(self, dtype: torch.dtype | None = None) -> None:
        """Compile and load now whatever a step could need, for logits of this dtype or by default of any."""
        importlib.import_module("logitsmith.kernels.repeats")  # importing these kernels compiles them
        with contextlib.suppress(ValueError):  # a vocabulary that grammars cannot use must fail only their requests
            self.vocabulary.preload()
        # Another sampler takes the steps, so that this one's seeds, processors and telemetry see nothing of them.
        size, built_ins = self.vocabulary.size, Registry(with_plug_ins=False)
        scratch = Sampler(size, device=self._device, backend=self._backend_name, processors=built_ins)
        take_first_steps(scratch, self._device, DTYPES if dtype is None else [dtype])

    def prepare(self, params: SamplingParams) -> Future[None]:
        """Check the parameters and start their slow preparation. Once the future is done, `add` will not block."""
        return self._admission.prepare(params)

    def has_processor_after_temperature(self, params: SamplingParams) -> bool:
        """Whether one of the request's processors runs after the temperature. `process` then needs `final=True`."""
        return self._dense.any_after_temperature(use.processor for use in self._registry.resolve(params))

    def add(
        self,
        request_id: Hashable,
        params: SamplingParams = _DEFAULTS,
        *,
        prompt_ids: abc.Sequence[int] = (),
        output_ids: abc.Sequence[int] = (),
        choice: int = 0,
    ) -> None:
        """Admit one sequence, or raise `InvalidRequest` and leave nothing behind. `output_ids` resumes one."""
        self._admit(request_id, params, prompt_ids, output_ids, RandomStream(operator.index(choice)))

    def snapshot(self, request_id: Hashable) -> Snapshot:
        """The sequence as it stands, as plain data for `restore`."""
        sequence = self._up_to_date(request_id)
        stream = sequence.stream
        observed = sequence.observations.save(sequence.output) if sequence.observations else None
        tokens = sequence.prompt[:], sequence.output[:]
        return Snapshot(sequence.params, *tokens, stream.choice, tuple(stream.keys), observed)

    def stop_reason(self, request_id: Hashable) -> str | None:
        """Why a processor ended the sequence, if one did at any committed token."""
        observations = self._up_to_date(request_id).observations
        return observations.stop[1] if observations and observations.stop else None

    def restore(self, request_id: Hashable, snapshot: Snapshot, seed: int | None = None) -> None:
        """Admit a sequence from any sampler's snapshot. Without a new `seed` it goes on just as the original would."""
        if not isinstance(snapshot, Snapshot):
            raise TypeError(f"snapshot must be what Sampler.snapshot returns, got {type(snapshot).__name__}")
        stream, observed = saved_state(snapshot)
        if (seed := _new_seed(seed)) is not None:
            stream.reseed(seed, len(snapshot.output_ids))
        self._admit(request_id, snapshot.params, snapshot.prompt_ids, snapshot.output_ids, stream, observed)

    def remove(self, request_id: Hashable) -> None:
        """Forget a sequence, if it is here. It may come back through `add` or `restore`."""
        if sequence := self._take_out(request_id):
            self._observer.suspend(sequence)

    def finish(self, request_id: Hashable) -> int:
        """Remove a sequence for good, and wait for its telemetry. Returns how many of its records were lost."""
        if (receipt := self.finish_later(request_id)) is None:
            return 0
        receipt.wait()
        return receipt.lost

    def finish_later(self, request_id: Hashable) -> Receipt | None:
        """As `finish`, for a loop that has other requests to run meanwhile. None if the sequence logs nothing."""
        return self._observer.finish(request_id, self._take_out(request_id))

    def flush(self) -> bool:
        """Wait up to the deadline for all telemetry, but not for a sink that is down. False if any is still queued."""
        if self._observer.logs:
            self._pipeline.catch_up()
        return self.telemetry is None or self.telemetry.logs.flush()

    def step(
        self, logits: Logits, request_ids: Iterable[Hashable], *, commit: bool = True, drafts: DraftIds = None
    ) -> Step:
        """Draw a token for each row of [rows, vocab] `logits`, and commit it unless told not to.

        A request in `drafts` owns one more consecutive row than it has drafts, and is left as it was: `commit` the
        tokens that you accept.
        """
        return self._pipeline.step(*self._checked(logits, request_ids, drafts), commit=commit)

    def verify(
        self,
        logits: Logits,
        request_ids: Iterable[Hashable],
        drafts: DraftIds,
        draft_probs: torch.Tensor | None = None,
    ) -> Verified:
        """Commit each request's accepted drafts, and one more token. The rows are as for `step` with drafts.

        Without `draft_probs` the tokens are those of ordinary steps. With it, they have the same distribution. It has
        one row for each draft, in the order of the logits: the probabilities that the draft was drawn from.
        """
        sequences, size = self._find(request_ids), self.vocabulary.size
        if drafts is not None and not isinstance(drafts, Mapping):
            raise TypeError(f"drafts must map request ids to lists of token ids, got {type(drafts).__name__}")
        if not drafts and draft_probs is None:
            return self._verifier.step(checked_logits(logits, (len(sequences), size), self._device_type), sequences)
        rows = DraftRows(sequences, drafts or {}, size)
        logits = checked_logits(logits, (len(rows.owners), size), self._device_type)
        probs = None if draft_probs is None else checked_draft_probs(draft_probs, rows, logits)
        if len(rows.owners) == len(sequences):
            return self._verifier.step(logits, sequences)
        if self._registry.batch_processors:
            raise ValueError(_ONE_ROW_EACH)
        return self._verifier.verify(logits, rows, probs)

    def forced_tokens(self, request_ids: Iterable[Hashable]) -> list[list[int]]:
        """For each request, up to 16 tokens of the text that its grammar forces next, to offer as drafts to `verify`.

        It changes no later token. The coming step reuses the masks that it computes.
        """
        sequences = self._find(request_ids)
        if not any(sequence.plan.has_grouped_processor for sequence in sequences):
            return [[] for _ in sequences]  # without a wait for the device
        self._pipeline.catch_up()
        return forced_tokens(sequences)

    def process(
        self, logits: Logits, request_ids: Iterable[Hashable], drafts: DraftIds = None, *, final: bool = False
    ) -> Processed:
        """For a host that draws the token: the logits after the processors and before the temperature.

        With `final` every stage runs, and they are the log-probabilities that `step` would draw from. Either way, a row
        whose processors observe its token or set a parameter is drawn here, and has only that token left.
        """
        stage = Stage.FINAL if final else Stage.EDITED
        return self._pipeline.process(*self._checked(logits, request_ids, drafts), stage)

    def probabilities(
        self, logits: Logits, request_ids: Iterable[Hashable], *, drafts: DraftIds = None
    ) -> torch.Tensor:
        """Exactly what `step` would draw from, as float32 [rows, vocab]. A row that would fail is all zeros."""
        return self._pipeline.export(*self._checked(logits, request_ids, drafts), Stage.FINAL).logits

    def write_telemetry(self, logits: Logits, request_ids: Iterable[Hashable]) -> None:
        """Write each logged row's telemetry now, for a host that draws the token and may never say which it was."""
        logits, sequences, _ = self._checked(logits, request_ids, None)
        if rows := [row for row, sequence in enumerate(sequences) if sequence.plan.log_target]:
            logged = [sequences[row] for row in rows]
            outcome = self._pipeline.measure(logits if logged == sequences else logits[rows], logged)
            self._observer.log_undrawn(logged, outcome)

    def commit(self, request_ids: Iterable[Hashable], token_ids: Any) -> dict[Hashable, str]:
        """Append a token, or a list of them, to each request. Returns the cause for each request that has failed."""
        self._pipeline.catch_up()
        sequences = self._find(request_ids)
        given = token_ids.tolist() if hasattr(token_ids, "tolist") else list(token_ids)
        if len(given) != len(sequences):
            raise ValueError(f"got {len(sequences)} request ids but {len(given)} tokens")
        tokens = {
            sequence: token_list(own, self.vocabulary.size)
            for sequence, own in zip(sequences, given, strict=True)
            if not sequence.error and not _ends_in_failure(own)
        }
        with UndoOnInterrupt(sequences):
            commit_lists(self._state, tokens)
        for sequence in sequences:
            if sequence not in tokens:
                sequence.fail("commit was given -1, the token of a row that failed")
        self._observer.log_new_tokens(sequences)
        return {sequence.id: sequence.error for sequence in sequences if sequence.error}

    def sync(self, request_id: Hashable, output_ids: abc.Sequence[int], *, unchanged: int = 0) -> str | None:
        """Make the output equal `output_ids`: keep the common prefix, and commit the rest.

        Returns the cause if a processor refuses a token. A sequence that had failed starts afresh from these tokens.
        `unchanged` is how many tokens at the start the caller knows to be equal, so that they are not compared.
        """
        sequence = self._up_to_date(request_id)
        if unchanged and not 0 < unchanged <= min(len(sequence.output), len(output_ids)):
            raise ValueError(f"unchanged must be from 0 to the shorter output's length, got {unchanged}")
        given = token_array(output_ids[unchanged:] if unchanged else output_ids, self.vocabulary.size, "output_ids")
        kept = unchanged + common_length(sequence.output[unchanged:], given)
        dropping = len(sequence.output) - kept
        with UndoOnInterrupt([sequence], dropping=dropping):
            sequence.rewind_to(kept)  # with nothing to drop too, since this is what revives a failed sequence
            commit_lists(self._state, {sequence: given[kept - unchanged :]})
        if dropping:
            self._observer.rewind(sequence, kept)
        if sequence.plan.log_target:
            self._observer.log_new_tokens([sequence])
        return sequence.error

    def rewind(self, request_id: Hashable, count: int, *, seed: int | None = None) -> None:
        """Drop the last `count` output tokens. Without a new `seed`, the same logits give the same ones again."""
        sequence, count, seed = self._up_to_date(request_id), operator.index(count), _new_seed(seed)
        if not 0 <= count <= len(sequence.output):
            raise ValueError(f"count must be from 0 to the output's length, {len(sequence.output)}, got {count}")
        if sequence.error:
            return
        with UndoOnInterrupt([sequence], dropping=count):
            sequence.rewind_to(len(sequence.output) - count)
        self._observer.rewind(sequence, len(sequence.output))
        if seed is not None and not sequence.error:
            sequence.reseed(seed)

    def score(self, logits: Logits, token_ids: abc.Sequence[int], *, logprobs: int = 0) -> list[TokenDetail]:
        """The raw logprob and rank of a given token in each row, with the `logprobs` likeliest."""
        tokens = token_array(token_ids, self.vocabulary.size, "token_ids")
        logits = checked_logits(logits, (len(tokens), self.vocabulary.size), self._device_type)
        scores = scoring.score(logits, np.array(tokens, np.int32), SamplingParams(logprobs=logprobs).logprobs or 0)
        return [TokenDetail(token, logprob, rank, packed_top(ids, top)) for token, logprob, rank, ids, top in scores]

    def _admit(
        self,
        request_id: Hashable,
        params: SamplingParams,
        prompt_ids: Any,
        output_ids: Any,
        stream: RandomStream,
        observed: SavedObservations | None = None,
    ) -> None:
        if request_id in self._sequences:
            raise ValueError(f"request {brief(request_id)} is already in the sampler")
        sequence = self._admission.admit(request_id, params, prompt_ids, output_ids, stream)
        if observed and sequence.observations:
            sequence.observations.resume(observed, sequence.output)
        self._observer.open(sequence)
        sequence.open()
        self._sequences[request_id] = sequence

    def _take_out(self, request_id: Hashable) -> Sequence | None:
        self._pipeline.layout = None  # it would keep the sequence in memory, and `_find` would still know its id
        if sequence := self._sequences.pop(request_id, None):
            self._pipeline.close(sequence)
        return sequence

    def _up_to_date(self, request_id: Hashable) -> Sequence:
        """The sequence, with the tokens of every step that is still on a device or in the backlog."""
        sequence = self._sequences.get(request_id) or self._find([request_id])[0]  # which raises
        self._pipeline.catch_up_with([sequence])
        return sequence

    def _find(self, request_ids: Iterable[Hashable]) -> list[Sequence]:
        if isinstance(request_ids, str):
            raise TypeError(f"request_ids must be a list of ids, got the string {brief(request_ids)}")
        request_ids, layout = list(request_ids), self._pipeline.layout
        # By identity, since `==` between two different ids may mean anything, as it does for arrays.
        if (
            layout
            and len(request_ids) == len(layout.owners)
            and all(map(operator.is_, request_ids, layout.request_ids))
        ):
            return layout.owners
        try:
            sequences = [self._sequences[request_id] for request_id in request_ids]
        except KeyError as error:
            raise ValueError(f"request {brief(error.args[0])} is not in the sampler") from None
        if len(set(sequences)) < len(sequences):
            repeated = next(sequence for sequence in sequences if sequences.count(sequence) > 1)
            raise ValueError(f"request {brief(repeated.id)} is named twice")
        return sequences

    def _checked(
        self, logits: Logits, request_ids: Iterable[Hashable], draft_ids: DraftIds
    ) -> tuple[torch.Tensor, list[Sequence], Drafts]:
        """The arguments of a step in the pipeline's terms, or an error before anything has changed."""
        sequences, size, drafts = self._find(request_ids), self.vocabulary.size, {}
        rows = len(sequences)
        if draft_ids:
            if self._registry.batch_processors:
                raise ValueError(_ONE_ROW_EACH)
            drafts = {each: token_list(draft_ids[each.id], size) for each in self._find(draft_ids)}
            if absent := drafts.keys() - sequences:
                raise ValueError(f"request {brief(absent.pop().id)} has drafts but is not in the step")
            rows += sum(map(len, drafts.values()))
        return checked_logits(logits, (rows, size), self._device_type), sequences, drafts


def _new_seed(seed: int | None) -> int | None:
    """A seed that is checked as a request's is. -1 means none there too."""
    return None if seed is None or seed == -1 else SamplingParams(seed=seed).seed


def _ends_in_failure(tokens: Any) -> bool:
    """Whether the last token is the -1 of a row that failed, which must not cost other requests their tokens."""
    tokens = tokens.tolist() if hasattr(tokens, "tolist") else tokens
    last = tokens[-1] if isinstance(tokens, list | tuple) and tokens else tokens
    return isinstance(last, int) and last == NONE
