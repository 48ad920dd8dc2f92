"""`Sampler`: from a batch of logits to its next tokens, in anyone's decode loop."""

import operator
from collections import abc
from collections.abc import Callable, Hashable, Iterable, Mapping
from concurrent.futures import Future
from typing import Any, Literal, TypeVar

import numpy as np
import torch

from logitsmith.contracts import TokenDetail, Vocabulary
from logitsmith.kernels import bitmask, rng
from logitsmith.kernels.backend import DTYPES, Outcome
from logitsmith.kernels.devices import make_backend
from logitsmith.kernels.layout import NONE, Stage, Status
from logitsmith.kernels.state import State
from logitsmith.params import SamplingParams
from logitsmith.params.errors import brief
from logitsmith.registry.registry import Registry
from logitsmith.sampler import scoring
from logitsmith.sampler.admission.admission import Admission
from logitsmith.sampler.admission.plan import token_array
from logitsmith.sampler.observers import explain
from logitsmith.sampler.observers.telemetry import Recorder
from logitsmith.sampler.pipeline.commit import Ledger
from logitsmith.sampler.pipeline.dense import DenseStages
from logitsmith.sampler.pipeline.drafts import Drafts
from logitsmith.sampler.pipeline.inputs import Gathered
from logitsmith.sampler.sequence import Sequence
from logitsmith.sampler.step import Step
from logitsmith.sampler.v1.driver import BatchDriver
from logitsmith.telemetry import Receipt, Telemetry

_Arrays = TypeVar("_Arrays", bound=tuple[Any, ...])
_DEFAULTS = SamplingParams()


class Sampler:
    """Holds each sequence's sampling state from `add` to `remove`, and samples any subset of them in any order.

    It never ends a sequence: stopping is the caller's job. One thread at a time may use it, but any may `prepare`.
    """

    def __init__(
        self,
        vocab_size: int,
        *,
        eos_token_ids: Iterable[int] = (),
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
        self._device = torch.device(device)
        self._on_cpu = self._device.type == "cpu"
        known = self.vocabulary._known
        self._state = State(self.vocabulary.size, None if known is None else bitmask.pack(known))
        self._registry = processors if isinstance(processors, Registry) else Registry(processors)
        self._backend = make_backend(backend, self._device)
        self._admission = Admission(self.vocabulary, self._registry, seed)
        driver = BatchDriver(self._registry.batch_processors, self.vocabulary.size, self._device)
        self._dense = DenseStages(self._registry.ordered, self._backend, self._state, driver)
        self._ledger = Ledger(self._state)
        self._recorder = Recorder(telemetry, self._ledger)
        self._sequences: dict[Hashable, Sequence] = {}
        self._explained: set[Sequence] = set()

    def __len__(self) -> int:
        return len(self._sequences)

    def __bool__(self) -> bool:
        return True  # also when empty

    def __contains__(self, request_id: Hashable) -> bool:
        return request_id in self._sequences

    def prepare(self, params: SamplingParams) -> Future[None]:
        """Check the parameters and start their slow preparation. Once the future is done, `add` will not block."""
        self._recorder.check(params)
        return self._admission.prepare(params)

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
        if request_id in self._sequences:
            raise ValueError(f"request {brief(request_id)} is already in the sampler")
        sequence = self._admission.admit(request_id, params, prompt_ids, output_ids, choice)
        self._recorder.open(sequence)
        sequence.open(self._state)
        self._sequences[request_id] = sequence
        if isinstance(params, explain.Explained):
            self._explained.add(sequence)

    def remove(self, request_id: Hashable) -> None:
        """Forget a sequence, if it is here. It may come back through `add`."""
        if sequence := self._take_out(request_id):
            self._recorder.park(sequence)

    def finish(self, request_id: Hashable) -> int:
        """Remove a sequence for good, and wait for its telemetry. Returns how many of its records were lost."""
        if (receipt := self.finish_later(request_id)) is None:
            return 0
        receipt.wait()
        return receipt.lost

    def finish_later(self, request_id: Hashable) -> Receipt | None:
        """As `finish`, for a loop that has other requests to run meanwhile. None if the sequence logs nothing."""
        self._admission.kept_seeds.pop(request_id, None)
        return self._recorder.finish(request_id, self._take_out(request_id))

    def flush(self) -> bool:
        """Wait up to the deadline for all telemetry, but not for a sink that is down. False if any is still queued."""
        if self._recorder.logs:
            self._ledger.settle()
        return self.telemetry is None or self.telemetry._flush()

    def step(
        self,
        logits: torch.Tensor,
        request_ids: Iterable[Hashable],
        *,
        commit: bool = True,
        drafts: Mapping[Any, abc.Sequence[int]] | None = None,
    ) -> Step:
        """Draw a token for each row of [rows, vocab] `logits`, and commit it unless told not to.

        A request in `drafts` owns one more consecutive row than it has drafts, and commits nothing.
        """
        may_lag = commit and not (self._registry.batch_processors or self._explained)
        gathered, outcome, plain_rows = self._evaluate(logits, request_ids, drafts, self._sample, may_lag=may_lag)
        step = Step(gathered, outcome)
        if self._recorder.logs:
            self._recorder.note(step, {key: self._tokens(run) for key, run in (drafts or {}).items()}, committed=commit)
        if commit:
            self._ledger.commit(step, plain_rows)
        return step

    def probabilities(
        self,
        logits: torch.Tensor,
        request_ids: Iterable[Hashable],
        *,
        drafts: Mapping[Any, abc.Sequence[int]] | None = None,
    ) -> torch.Tensor:
        """Exactly what `step` would draw from, as float32 [rows, vocab]. A row that would fail is all zeros."""
        return self._export(logits, request_ids, Stage.FINAL, drafts)[0]

    def commit(self, request_ids: Iterable[Hashable], token_ids: Any) -> dict[Hashable, str]:
        """Append a token, or a list of them, to each request. Returns the cause for each request that has failed."""
        self._ledger.settle()
        sequences = self._find(request_ids)
        given = token_ids.tolist() if hasattr(token_ids, "tolist") else list(token_ids)
        if len(given) != len(sequences):
            raise ValueError(f"got {len(sequences)} request ids but {len(given)} tokens")
        runs = [[] if sequence.error else self._to_commit(run) for sequence, run in zip(sequences, given, strict=True)]
        self._extend(sequences, runs)
        if self._recorder.logs:
            self._recorder.catch_up(sequences)
        return {sequence.id: sequence.error for sequence in sequences if sequence.error}

    def rewind(self, request_id: Hashable, count: int, *, seed: int | None = None) -> None:
        """Drop the last `count` output tokens. Without a new `seed`, the same logits give the same ones again."""
        self._ledger.settle()
        (sequence,) = self._find([request_id])
        if not 0 <= operator.index(count) <= len(sequence.output):
            raise ValueError(f"count must be from 0 to the output's length, {len(sequence.output)}, got {count}")
        seed = SamplingParams(seed=seed).seed
        if sequence.error:
            return
        sequence.rewind(self._state, operator.index(count))
        self._recorder.rewound(sequence)
        if seed is not None and seed != -1 and not sequence.error:
            sequence.close(self._state)
            sequence.history._key = rng.stream_key(seed, sequence.choice)
            sequence.open(self._state)

    def score(self, logits: torch.Tensor, token_ids: abc.Sequence[int], *, logprobs: int = 0) -> list[TokenDetail]:
        """The raw logprob and rank of a given token in each row, with the `logprobs` likeliest."""
        tokens = token_array(token_ids, self.vocabulary.size, "token_ids")
        self._check_logits(logits, len(tokens))
        return scoring.score(logits, np.array(tokens, np.int32), SamplingParams(logprobs=logprobs).logprobs or 0)

    def _preempt(self, request_id: Hashable) -> None:
        """As `remove`, for a caller who is sure to `add` or `finish` it: it keeps the seed that it was given."""
        self._admission.kept_seeds[request_id] = self._sequences[request_id].seed
        self.remove(request_id)

    def _to_commit(self, run: Any) -> list[int] | None:
        """None if the run ends with the -1 of a row that failed, which must not cost the others their tokens."""
        run = run.tolist() if hasattr(run, "tolist") else run
        last = run[-1] if isinstance(run, list | tuple) and run else run
        return None if isinstance(last, int) and last == NONE else self._tokens(run)

    def _extend(self, sequences: list[Sequence], runs: list[list[int] | None]) -> None:
        lengths = [len(sequence.output) for sequence in sequences]
        try:
            for sequence, run in zip(sequences, runs, strict=True):
                if run is None:
                    sequence.fail(self._state, "commit was given -1, the token of a row that failed")
                else:
                    sequence.extend(self._state, run)
        except BaseException:
            for sequence, length in zip(sequences, lengths, strict=True):
                sequence.restore(self._state, length)
            raise

    def _take_out(self, request_id: Hashable) -> Sequence | None:
        self._ledger.settle()
        if sequence := self._sequences.pop(request_id, None):
            sequence.close(self._state)
            self._explained.discard(sequence)
        return sequence

    def _log_ahead(self, logits: torch.Tensor, request_ids: Iterable[Hashable]) -> None:
        """Log each row as its request's next token, for a host that draws it and may never say which it was."""
        sequences = self._find(request_ids) if self._recorder.logs else []
        if rows := [row for row, sequence in enumerate(sequences) if sequence in self._recorder.logs]:
            self._ledger.settle()
            logits, gathered = self._check_logits(logits, len(sequences)), Gathered([sequences[row] for row in rows])
            logits = logits if len(rows) == len(sequences) else logits[rows]
            self._recorder.ahead(Step(gathered, self._backend.sample(logits, self._state, gathered.rows)))

    def _export(
        self,
        logits: torch.Tensor,
        request_ids: Iterable[Hashable],
        stage: Stage,
        drafts: Mapping[Any, abc.Sequence[int]] | None = None,
    ) -> tuple[torch.Tensor, dict[int, str]]:
        """Every row as it stands after `stage` and that stage's processors, and the cause for each that fails."""

        def run(logits: torch.Tensor, gathered: Gathered) -> tuple[torch.Tensor, Any]:
            gathered.collect_edits(logits)
            self._dense.run(logits, gathered, min(stage, Stage.SCALED))
            return self._backend.export(logits, self._state, gathered.rows, np.arange(len(logits)), stage)

        gathered, (values, status), _ = self._evaluate(logits, request_ids, drafts, run)
        return values, {row: gathered.cause(row, status[row]) for row in np.flatnonzero(status != Status.OK).tolist()}

    def _sample(self, logits: torch.Tensor, gathered: Gathered) -> Outcome:
        if self._explained:
            explain.watch(gathered)
        gathered.collect_edits(logits)
        self._dense.run(logits, gathered)
        outcome = self._backend.sample(logits, self._state, gathered.rows)
        if self._explained:
            explain.report(logits, self._state, gathered, outcome)
        return outcome

    def _evaluate(
        self,
        logits: torch.Tensor,
        request_ids: Iterable[Hashable],
        drafts: Mapping[Any, abc.Sequence[int]] | None,
        run: Callable[[torch.Tensor, Gathered], _Arrays],
        *,
        may_lag: bool = False,
    ) -> tuple[Gathered, _Arrays, list[int] | None]:
        """Check a call, and `run` its rows. With drafts, also returns the rows of the requests that have none."""
        sequences = self._find(request_ids)
        if not drafts:
            logits = self._check_logits(logits, len(sequences))
            self._ledger.before_step(sequences, may_lag=may_lag, dtype=logits.dtype)
            gathered = Gathered(sequences)
            return gathered, run(logits, gathered), None
        if self._registry.batch_processors:
            raise ValueError("drafts cannot be used with a BatchProcessor, which knows one row for each request")
        drafting = dict(zip(self._find(drafts), map(self._tokens, drafts.values()), strict=True))
        if absent := drafting.keys() - sequences:
            raise ValueError(f"request {brief(absent.pop().id)} has drafts but is not in the step")
        rows = Drafts(sequences, drafting)
        logits = self._check_logits(logits, len(rows.sequences))
        self._ledger.settle()
        return *rows.evaluate(self._state, lambda gathered: run(logits, gathered)), rows.plain_rows

    def _find(self, request_ids: Iterable[Hashable]) -> list[Sequence]:
        if isinstance(request_ids, str):
            raise TypeError(f"request_ids must be a list of ids, got the string {brief(request_ids)}")
        try:
            sequences = [self._sequences[request_id] for request_id in request_ids]
        except KeyError as error:
            raise ValueError(f"request {brief(error.args[0])} is not in the sampler") from None
        if len(set(sequences)) < len(sequences):
            repeated = next(sequence for sequence in sequences if sequences.count(sequence) > 1)
            raise ValueError(f"request {brief(repeated.id)} is named twice")
        return sequences

    def _tokens(self, run: Any) -> list[int]:
        run = run.tolist() if hasattr(run, "tolist") else run
        tokens = token_array(run if isinstance(run, abc.Sized) else [run], self.vocabulary.size, "token_ids")
        return list(tokens.tolist())

    def _check_logits(self, logits: torch.Tensor, rows: int) -> torch.Tensor:
        if not isinstance(logits, torch.Tensor) or logits.dtype not in DTYPES or logits.layout != torch.strided:
            got = f"{logits.dtype} ({logits.layout})" if isinstance(logits, torch.Tensor) else type(logits).__name__
            raise TypeError(f"logits must be a dense float32, bfloat16 or float16 tensor, got {got}")
        if logits.shape != (rows, self.vocabulary.size):
            raise ValueError(f"logits must have the shape {(rows, self.vocabulary.size)}, got {tuple(logits.shape)}")
        if not (logits.is_cpu if self._on_cpu else logits.device.type == self._device.type):
            raise ValueError(f"the logits are on {logits.device}, but the sampler is for {self._device}")
        if rows and (logits.is_cpu or logits.is_cuda) and not _has_memory(logits):
            got = f"a {type(logits).__name__} with none; of a DTensor, pass full_tensor()"
            raise TypeError(f"logits must have memory of their own, got {got}")
        logits = logits.resolve_neg() if logits.is_neg() else logits
        return logits.detach() if logits.requires_grad else logits


def _has_memory(logits: torch.Tensor) -> bool:
    """The kernels read by address. That of a wrapper such as DTensor, or of a freed tensor, is an offset from null."""
    return logits.data_ptr() > logits.storage_offset() * logits.itemsize
