"""A plug-in for vLLM's V1 interface. It knows nothing of logitsmith, and imports only under a vLLM."""

import torch
from vllm import SamplingParams
from vllm.v1.sample.logits_processor import BatchUpdate, LogitsProcessor, MoveDirectionality


class CountByMaxTokens(LogitsProcessor):
    """Adds `max_tokens` to the last token. Only vLLM's own parameters would tell it that field."""

    def __init__(self, vllm_config, device, is_pin_memory):
        self.size, self.rows = vllm_config.model_config.get_vocab_size(), {}

    @classmethod
    def validate_params(cls, params):
        if (params.extra_args or {}).get("count") not in (None, True):
            raise ValueError("count must be true")

    def is_argmax_invariant(self):
        return False

    def update_state(self, batch_update):
        if batch_update is None:
            return
        assert isinstance(batch_update, BatchUpdate)
        for row in batch_update.removed:
            self.rows.pop(row, None)
        for row, params, prompt, output in batch_update.added:
            assert isinstance(params, SamplingParams)
            self.rows[row] = (params.max_tokens, prompt, output) if params.extra_args == {"count": True} else None
        for source, target, direction in batch_update.moved:
            self.rows[target], displaced = self.rows.pop(source, None), self.rows.get(target)
            self.rows[source] = displaced if direction is MoveDirectionality.SWAP else None

    def apply(self, logits):
        for row, (step, prompt, output) in ((row, state) for row, state in self.rows.items() if state):
            logits[row] = -torch.inf
            logits[row, ((output or prompt)[-1] + step) % (self.size - 1)] = 0
        return logits
