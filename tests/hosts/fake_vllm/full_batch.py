"""The calls that vLLM makes for a batch of a real size, with no model and none of vLLM's own stages."""

import pkgutil
import sys
from types import SimpleNamespace

import torch

from tests.hosts.fake_vllm.api import BatchUpdate, SamplingParams
from tests.hosts.fake_vllm.install import config_for


class FullBatch:
    """vLLM must be installed. Row 0 is never ours: it has not opted in, or is part-way through its prefill."""

    def __init__(self, route, settings, rows, vocab_size, device, dtype=torch.float32):
        sys.modules["vllm.tokenizers"].cached_tokenizer_from_config = lambda model_config: None
        config = config_for(route, "V1", settings, device=device)
        config.model_config.get_vocab_size, config.scheduler_config.max_num_seqs = lambda: vocab_size, rows
        config.model_config.dtype = dtype
        self._route = route
        worker = pkgutil.resolve_name(config.parallel_config.worker_cls)(config)
        worker.load_model()
        self._runner = worker.model_runner

    def admit(self, rows, kinds):
        """The rows take turns at these dicts of vLLM's parameters. A later call must have no fewer rows."""
        params = [SamplingParams(), *(SamplingParams(**kinds[row % len(kinds)]) for row in range(1, rows))]
        batch, self._outputs = self._runner.input_batch, [[] for _ in params]
        batch.req_ids = list(map(str, range(rows)))
        for request_id, own, output in zip(batch.req_ids, params, self._outputs, strict=True):
            state = SimpleNamespace(sampling_params=own, prompt_token_ids=[1, 2], output_token_ids=output)
            self._runner.requests[request_id] = state
        added = [(row, own, [1, 2], self._outputs[row]) for row, own in enumerate(params)]
        batch.logitsprocs.all[0].update_state(BatchUpdate(batch_size=rows, removed=[], added=added, moved=[]))
        self._runner.discard_request_mask.np = (torch.arange(rows) == 0).numpy()

    def step(self, logits):
        if self._route == "Worker":
            self._runner.sampler.forward(logits, self._runner.input_batch.sampling_metadata)
        else:
            self._runner.input_batch.logitsprocs.all[0].apply(logits)
        for output in self._outputs[1:]:
            output.append(0)
