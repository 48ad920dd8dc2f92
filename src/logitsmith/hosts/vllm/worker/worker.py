"""`Worker`: the platform's own vLLM worker, with our sampler in the place of vLLM's."""

from typing import Any

from vllm.platforms import current_platform

from logitsmith.hosts.common.settings import read_settings
from logitsmith.hosts.vllm import config as facts
from logitsmith.hosts.vllm.requests import Core, logger
from logitsmith.hosts.vllm.worker.step import Drawer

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

    _forget: Any = None

    def load_model(self, *arguments: Any, **named: Any) -> None:
        super().load_model(*arguments, **named)
        if (sampler := take_over(self.model_runner, self.vllm_config)) is not None:
            self._forget = sampler.forget

    def execute_model(self, scheduler_output: Any, *rest: Any, **named: Any) -> Any:
        if self._forget is not None:
            self._forget(scheduler_output.finished_req_ids)
        return super().execute_model(scheduler_output, *rest, **named)


def take_over(runner: Any, vllm_config: Any) -> Any:
    """Turn the runner's sampler into ours and return it, or log why not and return None."""
    from logitsmith.hosts.vllm.worker.samplers import (
        replacement_for,  # after the worker, which patches what this imports
    )

    settings = read_settings(vllm_config)
    try:
        if obstacle := facts.obstacle_to_worker(vllm_config, settings):
            raise LookupError(obstacle)
        if getattr(runner, "sampler", ...) is None:  # an early stage of a pipeline
            return None
        kind = replacement_for(runner)
    except (LookupError, AttributeError) as reason:
        logger.warning("logitsmith keeps vLLM's own sampler, because %s%s", reason, _what_is_lost(vllm_config))
        return None
    core = Core.of(vllm_config, runner.device)
    core.is_taken_over = True
    core.warm_up(getattr(vllm_config.model_config, "head_dtype", vllm_config.model_config.dtype))
    # Its class changes, and not the object: others hold that already, and its constructor differs between releases.
    sampler = runner.sampler
    sampler.__class__ = type(kind.__name__, (kind, type(sampler)), {})
    sampler.take_over(runner, Drawer(core))
    logger.info("logitsmith has replaced vLLM's sampler")
    return sampler


def _what_is_lost(vllm_config: Any) -> str:
    if any(map(facts.is_ours, vllm_config.model_config.logits_processors or ())):
        return ""
    return "; its processors and telemetry are off without --logits-processors logitsmith.hosts.vllm:Processors"
