"""`Worker`: the platform's own vLLM worker, with our sampler in the place of vLLM's."""

from typing import Any

import torch
from vllm.platforms import current_platform

from logitsmith.hosts.vllm import config
from logitsmith.hosts.vllm.shared import SharedSampler, logger
from logitsmith.hosts.vllm.worker.step import WorkerStep

if current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as StockWorker
elif current_platform.is_cuda_alike():
    from vllm.v1.worker.gpu_worker import Worker as StockWorker
else:
    raise ImportError(
        f"logitsmith's Worker is for CPUs and GPUs, not for {current_platform.device_name!r}: "
        "use --logits-processors logitsmith.hosts.vllm:Processors"
    )


class Worker(StockWorker):  # type: ignore[misc]
    """Samples every request with logitsmith, or says once why it cannot and leaves vLLM's sampler in place."""

    _logitsmith_step: WorkerStep | None = None

    def load_model(self, *arguments: Any, **named: Any) -> None:
        super().load_model(*arguments, **named)
        self._logitsmith_step = take_over(self.model_runner, self.vllm_config)

    def execute_model(self, scheduler_output: Any, *rest: Any, **named: Any) -> Any:
        if self._logitsmith_step is not None:
            self._logitsmith_step.follow(scheduler_output)
        return super().execute_model(scheduler_output, *rest, **named)


def take_over(runner: Any, vllm_config: Any) -> WorkerStep | None:
    """Make the runner's sampler draw with ours, or log why not and return None."""
    from logitsmith.hosts.vllm.worker.samplers import (
        replacement_for,  # only now, as vLLM's worker patches what this imports
    )

    try:
        if obstacle := config.obstacle_to_worker(vllm_config):
            raise LookupError(obstacle)
        if getattr(runner, "sampler", ...) is None:  # an early stage of a pipeline
            return None
        kind = replacement_for(runner)
    except (LookupError, AttributeError) as reason:
        logger.warning("logitsmith keeps vLLM's own sampler, because %s%s", reason, _what_is_lost(vllm_config))
        return None
    shared = SharedSampler.of(vllm_config, runner.device)
    shared.worker_draws = True
    shared.sampler.warm_up(getattr(vllm_config.model_config, "head_dtype", vllm_config.model_config.dtype))
    # The first call opens the ranks' connection, which takes time and device memory.
    shared.ranks.follow_first(torch.zeros(1, dtype=torch.int64, device=runner.device))
    # The object stays and its class changes: vLLM holds it in several places, and its constructor differs by release.
    sampler, step = runner.sampler, WorkerStep(shared)
    sampler.__class__ = type(kind.__name__, (kind, type(sampler)), {})
    sampler.attach(runner, step)
    logger.info("logitsmith has replaced vLLM's sampler")
    return step


def _what_is_lost(vllm_config: Any) -> str:
    if any(map(config.is_ours, vllm_config.model_config.logits_processors or ())):
        return ""
    return "; its processors and telemetry are off without --logits-processors logitsmith.hosts.vllm:Processors"
