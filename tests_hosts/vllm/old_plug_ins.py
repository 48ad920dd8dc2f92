"""Plug-ins as people wrote them for vLLM's V1 interface. They know nothing of logitsmith."""

import torch
from vllm import SamplingParams
from vllm.v1.sample.logits_processor import AdapterLogitsProcessor, LogitsProcessor
from vllm.v1.sample.logits_processor.interface import MoveDirectionality


class CountUp(LogitsProcessor):
    """Follows the rows itself, and forces the number after the sequence's last token."""

    def __init__(self, vllm_config, device, is_pin_memory):
        self.size, self.rows = vllm_config.model_config.hf_config.vocab_size, {}

    @classmethod
    def validate_params(cls, params):
        if not isinstance((params.extra_args or {}).get("count_by", 1), int):
            raise ValueError("count_by must be an integer")

    def is_argmax_invariant(self):
        return False

    def update_state(self, batch_update):
        if batch_update is None:
            return
        for row in batch_update.removed:
            self.rows.pop(row, None)
        for row, params, prompt, output in batch_update.added:
            assert isinstance(params, SamplingParams)
            step = (params.extra_args or {}).get("count_by")
            self.rows[row] = step and (step, prompt, output)
        for source, target, direction in batch_update.moved:
            moving, displaced = self.rows.pop(source, None), self.rows.pop(target, None)
            self.rows[target] = moving
            if direction == MoveDirectionality.SWAP:
                self.rows[source] = displaced

    def apply(self, logits):
        for row, (step, prompt, output) in ((row, state) for row, state in self.rows.items() if state):
            logits[row] = -torch.inf
            logits[row, ((output or prompt)[-1] + step) % (self.size - 1)] = 0
        return logits


class OnlyEven(AdapterLogitsProcessor):
    def is_argmax_invariant(self):
        return False

    def new_req_logits_processor(self, params):
        def process(output_ids, logits):
            logits[1::2] = -torch.inf
            return logits

        return process if (params.extra_args or {}).get("only_even") else None
