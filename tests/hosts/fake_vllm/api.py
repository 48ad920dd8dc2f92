"""The types that vLLM shows to a plug-in."""

import enum
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from tests.hosts.parts import EOS, VOCAB

MAX_NUM_SEQS, MAX_MODEL_LEN = 4, 96


class VLLMValidationError(ValueError):
    pass


@dataclass
class SamplingParams:
    n: int = 1
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words_token_ids: list[list[int]] | None = None
    min_tokens: int = 0
    max_tokens: int = 16
    stop: list[str] = field(default_factory=list)
    stop_token_ids: list[int] = field(default_factory=list)
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    logprobs: int | None = None
    logprob_token_ids: list[int] | None = None
    thinking_token_budget: int | None = None
    extra_args: dict[str, Any] | None = None
    # The front end completes these two, after it has validated the request.
    eos_token_id: int | None = None
    all_stop_token_ids: set[int] = field(default_factory=set)


class VllmConfig:
    def __init__(self, settings, *, runner, plug_ins, worker_cls, is_async, drafts, logprobs_mode, device):
        self.additional_config = {"logitsmith": settings}
        self.use_v2_model_runner = runner == "V2"
        self.model_config = SimpleNamespace(
            get_vocab_size=lambda: VOCAB,
            try_get_generation_config=lambda: {"eos_token_id": EOS},
            max_model_len=MAX_MODEL_LEN,
            dtype=torch.float32,
            seed=0,
            runner_type="generate",
            logprobs_mode=logprobs_mode,
            logits_processors=plug_ins,
        )
        self.parallel_config = SimpleNamespace(rank=0, data_parallel_rank=0, worker_cls=worker_cls)
        self.scheduler_config = SimpleNamespace(max_num_seqs=MAX_NUM_SEQS, async_scheduling=is_async)
        self.device_config = SimpleNamespace(device_type=device.type, device=device)
        self.speculative_config = SimpleNamespace(num_speculative_tokens=drafts) if drafts else None


class MoveDirectionality(enum.Enum):
    UNIDIRECTIONAL = enum.auto()
    SWAP = enum.auto()


@dataclass(frozen=True, kw_only=True)
class BatchUpdate:
    batch_size: int
    removed: list
    added: list
    moved: list


class V1LogitsProcessor(ABC):
    @abstractmethod
    def is_argmax_invariant(self): ...

    @abstractmethod
    def update_state(self, batch_update): ...

    @abstractmethod
    def apply(self, logits): ...


class V2LogitsProcessor(ABC):
    def apply_staged_writes(self):
        return None

    @abstractmethod
    def apply(self, logits, ctx): ...


class LogprobsTensors(NamedTuple):
    logprob_token_ids: torch.Tensor  # [rows, 1 + listed], the sampled token first
    logprobs: torch.Tensor
    selected_token_ranks: torch.Tensor


@dataclass
class SamplerOutput:
    sampled_token_ids: torch.Tensor  # [rows, 1]
    logprobs_tensors: LogprobsTensors | None
