"""Checks requests and hands them to the scheduler. It is loaded as `vllm`, so a plug-in finds vLLM on the stack."""

import copy
import itertools
import pkgutil

from tests.hosts.fake_vllm.api import SamplingParams, VLLMValidationError
from tests.hosts.fake_vllm.scheduler import Request, Scheduler
from tests.hosts.fake_vllm.worker import plug_in_classes
from tests.hosts.parts import EOS


class LLM:
    def __init__(self, vllm_config, tokenizer):
        self.vllm_config = vllm_config
        worker_class = pkgutil.resolve_name(vllm_config.parallel_config.worker_cls)
        worker = self.worker = worker_class(copy.copy(vllm_config))  # in vLLM, it has a process of its own
        worker.load_model()
        self.runner = worker.model_runner
        self._scheduler = Scheduler(worker, tokenizer, vllm_config.scheduler_config.async_scheduling)
        self._ids = map(str, itertools.count())
        self.compile_or_warm_up_model()

    def compile_or_warm_up_model(self):
        """vLLM's worker sends a request of its own through a whole step, and then measures the free memory."""
        self.runner.warm_up()
        self._scheduler.run([Request("_warmup_0_", SamplingParams(max_tokens=1), [0], [])])

    def complete(self, prompts, *fields, preempt_at=()):
        """One request for each dict of vLLM's parameters. Each is preempted as its output reaches those lengths."""
        requests = [
            Request(next(self._ids), self._checked(SamplingParams(**given)), list(prompt), list(preempt_at))
            for prompt, given in zip(prompts[: len(fields)], fields, strict=True)
        ]
        self._scheduler.run(requests)
        assert any(request.preemptions for request in requests) == bool(preempt_at)
        return requests

    def tokens(self, prompts, *fields, preempt_at=()):
        return [request.token_ids for request in self.complete(prompts, *fields, preempt_at=preempt_at)]

    def _checked(self, params):
        for plug_in in plug_in_classes(self.vllm_config):
            try:
                plug_in.validate_params(params)
            except ValueError as error:
                raise VLLMValidationError(str(error)) from error
        params = copy.deepcopy(params)
        params.eos_token_id = None if params.ignore_eos else EOS
        params.all_stop_token_ids = {EOS, *params.stop_token_ids}
        return params
