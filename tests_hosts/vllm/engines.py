"""Live vLLM engines in this process, so short of room that they chunk prompts and preempt requests."""

import contextlib
import gc
from unittest import mock

import vllm
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.platforms import current_platform

PROCESSORS = {"logits_processors": ["logitsmith.hosts.vllm:Processors"]}
WORKER = PROCESSORS | {"worker_cls": "logitsmith.hosts.vllm.Worker"}
CRAMPED = {
    "dtype": "float32",
    "enforce_eager": True,
    "max_model_len": 96,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 24,
    "block_size": 32,
    "num_gpu_blocks_override": 5,
    "kv_cache_memory_bytes": 2**24,
    "enable_prefix_caching": False,
}


class Engine:
    def __init__(self, llm):
        self.llm = llm

    @property
    def runner(self):
        return self.llm.llm_engine.model_executor.driver_worker.worker.model_runner

    def complete(self, prompts, *fields):
        """One request for each prompt, with its dict of vLLM's parameters."""
        params = [vllm.SamplingParams(**{"max_tokens": 10} | given) for given in fields]
        prompts = [{"prompt_token_ids": prompt} for prompt, _ in zip(prompts, fields, strict=False)]
        return [result.outputs[0] for result in self.llm.generate(prompts, params, use_tqdm=False)]

    def tokens(self, prompts, *fields):
        return [list(output.token_ids) for output in self.complete(prompts, *fields)]

    @contextlib.contextmanager
    def preempting(self):
        """Fails unless a request is preempted inside the block."""
        scheduler = self.llm.llm_engine.engine_core.engine_core.scheduler
        with mock.patch.object(scheduler, "_preempt_request", wraps=scheduler._preempt_request) as preempt:
            yield
        assert preempt.called

    @contextlib.contextmanager
    def preempting_after(self, length):
        """Preempts the one running request once it has this many tokens, and fails if it never has."""
        scheduler, lengths = self.llm.llm_engine.engine_core.engine_core.scheduler, []
        stock = scheduler.schedule

        def schedule(*arguments, **options):
            if not lengths and scheduler.running and scheduler.running[0].num_output_tokens == length:
                lengths.append(length)
                scheduler.reset_prefix_cache(reset_running_requests=True)
            return stock(*arguments, **options)

        with mock.patch.object(scheduler, "schedule", schedule), self.preempting():
            yield


@contextlib.contextmanager
def running(model, route, settings, *, is_async=False, **options):
    with _scheduling(is_async):
        llm = vllm.LLM(model, **CRAMPED | route | options, additional_config={"logitsmith": settings})
    assert llm.llm_engine.vllm_config.scheduler_config.async_scheduling == is_async
    engine = Engine(llm)
    try:
        yield engine
    finally:
        llm.llm_engine.engine_core.shutdown()
        del llm, engine.llm
        cleanup_dist_env_and_memory()
        gc.collect()


def _scheduling(is_async):
    platform, stock = type(current_platform), current_platform.check_and_update_config

    def update(vllm_config):
        stock(vllm_config)
        vllm_config.scheduler_config.async_scheduling = is_async

    return mock.patch.object(platform, "check_and_update_config", staticmethod(update))
