"""The one `Sampler` of a vLLM worker process."""

import functools
import logging
import random
import weakref
from typing import Any, ClassVar

import torch

from logitsmith.contracts import Vocabulary
from logitsmith.hosts.common import faults
from logitsmith.hosts.common.preemption import RemovedRequests
from logitsmith.hosts.vllm import config
from logitsmith.hosts.vllm.ranks import Ranks
from logitsmith.hosts.vllm.reserve import MemoryReserve
from logitsmith.hosts.vllm.searching import messages
from logitsmith.hosts.vllm.searching.jobs import SearchJobs
from logitsmith.hosts.vllm.translate import Translator
from logitsmith.hosts.vllm.v1_plug_ins import as_batch_processor, optional_module
from logitsmith.sampler import Sampler

logger = logging.getLogger("vllm.logitsmith")  # under vLLM's own, to share its handlers and level
describe = functools.partial(faults.describe, logger=logger)


class SharedSampler:
    """Shared by all that one worker holds: `Processors`, `Worker`, and vllm-spyre's instance for each row."""

    _by_config: ClassVar["weakref.WeakValueDictionary[int, SharedSampler]"] = weakref.WeakValueDictionary()

    @classmethod
    def of(cls, vllm_config: Any, device: torch.device) -> "SharedSampler":
        shared = cls._by_config.get(id(vllm_config))
        if shared is None:
            shared = cls._by_config[id(vllm_config)] = cls(vllm_config, torch.device(device))
        return shared

    def __init__(self, vllm_config: Any, device: torch.device) -> None:
        self.translator = Translator(vllm_config)
        settings = self.translator.settings
        if self.translator.sees_batches and vllm_config.speculative_config:
            raise ValueError("a V1 plug-in knows one row for each request, so it cannot run with speculative decoding")
        self.worker_draws = False  # set once `Worker` has replaced vLLM's sampler; `Processors` then does nothing
        self._config = vllm_config  # held, so that no other object can take its id
        self.seeds = random.Random(config.replica_name(vllm_config))  # ranks open the same requests, so they agree
        self.ranks = Ranks(vllm_config)
        # A whole batch can be preempted at once, and as many requests again may finish before it is back.
        self.removed = RemovedRequests(2 * vllm_config.scheduler_config.max_num_seqs)
        entries = self.translator.entries
        self.sampler = Sampler(
            **config.vocabulary_options(vllm_config),
            processors=[as_batch_processor(plug_in, vllm_config) if plug_in else entry for entry, plug_in in entries],
            device=device,
            seed=self.seeds.getrandbits(63),
            backend=settings.backend,
            telemetry=settings.open_telemetry() if config.writes_telemetry(vllm_config) else None,
        )
        self.sampler.warm_up(torch.float32)
        self.reserve = MemoryReserve(vllm_config, device, sees_batches=self.translator.sees_batches)
        self.stop_vocabulary = _for_stop_rules(self.sampler.vocabulary)
        self.search_jobs = SearchJobs(self.sampler, describe)
        # `LLM.collective_rpc` calls a worker's method by name. Sending it a function would take vLLM's insecure
        # serialisation, and an extension class would take one more option at start-up.
        if workers := optional_module("vllm.v1.worker.worker_base"):
            setattr(workers.WorkerBase, messages.METHOD, _answer_search)
        unnamed = (*self.translator.registry.batch_processors, *self.translator.plug_ins)
        settings.log(logger, [*self.sampler.processors, *(each.__name__ for each in unnamed)])


def _answer_search(worker: Any, message: bytes) -> bytes:
    return SharedSampler.of(worker.vllm_config, worker.device).search_jobs.answer(message)


def _for_stop_rules(vocabulary: Vocabulary) -> Vocabulary:
    """vLLM finds stop strings itself, so a tokenizer that we cannot read must not cost a request its `stop`."""
    try:
        if vocabulary.tokenizer is not None and vocabulary.token_bytes:
            return vocabulary
    except ValueError as error:
        logger.warning("logitsmith will refuse the requests that need their tokens' text: %s", error)
    return Vocabulary(vocabulary.size, eos_token_ids=vocabulary.eos_token_ids)
