"""The stock worker, which logitsmith's `Worker` subclasses."""

import pkgutil

from tests.hosts.fake_vllm import runner_v1, runner_v2
from tests.hosts.fake_vllm.api import V1LogitsProcessor, V2LogitsProcessor


def plug_in_classes(vllm_config):
    classes = [pkgutil.resolve_name(name) for name in vllm_config.model_config.logits_processors]
    interface = V2LogitsProcessor if vllm_config.use_v2_model_runner else V1LogitsProcessor
    assert all(issubclass(each, interface) for each in classes)
    return classes


class CPUWorker:
    def __init__(self, vllm_config):
        self.vllm_config = vllm_config

    def load_model(self):
        runner = runner_v2.Runner if self.vllm_config.use_v2_model_runner else runner_v1.Runner
        self.model_runner = runner(self.vllm_config, plug_in_classes(self.vllm_config))

    def execute_model(self, scheduler_output):
        return self.model_runner.execute_model(scheduler_output)
