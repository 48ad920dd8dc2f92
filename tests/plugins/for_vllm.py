"""Classes as people write them for vLLM's V1 interface. They know nothing of logitsmith."""

import torch
from transformers import AutoTokenizer
from vllm import LLM, SamplingParams
from vllm.config import VllmConfig
from vllm.exceptions import VLLMValidationError
from vllm.logger import init_logger
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.sample.logits_processor import AdapterLogitsProcessor, RequestLogitsProcessor
from vllm.v1.sample.logits_processor.interface import BatchUpdate, LogitsProcessor, MoveDirectionality

logger = init_logger("specimens")
DEMONSTRATION = SamplingParams(detokenize=False, extra_args={"say": "hello"})


def only(logits, token):
    logits.fill_(-torch.inf)
    logits[token] = 0
    return logits


class Say(AdapterLogitsProcessor):
    """Says the text in `say`, and then ends."""

    def __init__(self, vllm_config: VllmConfig, device: torch.device, is_pin_memory: bool):
        super().__init__(vllm_config, device, is_pin_memory)
        self.tokenizer = self.load(vllm_config.model_config)

    def load(self, model_config):
        return cached_tokenizer_from_config(model_config)

    @classmethod
    def validate_params(cls, params: SamplingParams):
        if not isinstance((params.extra_args or {}).get("say", ""), str):
            raise VLLMValidationError("say must be text", parameter="say")

    def is_argmax_invariant(self) -> bool:
        return False

    def new_req_logits_processor(self, params: SamplingParams) -> RequestLogitsProcessor | None:
        if not (text := (params.extra_args or {}).get("say")):
            return None
        logger.warning_once("saying %s", text)
        script = [*self.tokenizer.encode(text, add_special_tokens=False), params.eos_token_id]
        return lambda output_ids, logits: only(logits, script[min(len(output_ids), len(script) - 1)])


class SayByName(Say):
    def load(self, model_config):
        return AutoTokenizer.from_pretrained(model_config.tokenizer, trust_remote_code=model_config.trust_remote_code)


class CountUp(LogitsProcessor):
    """Follows the rows itself, and forces the last token plus `count_by`."""

    def __init__(self, vllm_config: VllmConfig, device: torch.device, is_pin_memory: bool):
        self.size, self.rows = vllm_config.model_config.get_vocab_size(), {}

    def is_argmax_invariant(self) -> bool:
        return False

    def update_state(self, batch_update: BatchUpdate | None):
        if batch_update is None:
            return
        assert isinstance(batch_update, BatchUpdate)
        for row in batch_update.removed:
            self.rows.pop(row, None)
        for row, params, prompt, output in batch_update.added:
            assert isinstance(params, SamplingParams)
            self.rows[row] = ((params.extra_args or {}).get("count_by"), prompt, output)
        for source, target, direction in batch_update.moved:
            self.rows[target], displaced = self.rows.pop(source), self.rows.get(target)
            if direction is MoveDirectionality.SWAP:
                self.rows[source] = displaced

    def apply(self, logits: torch.Tensor) -> torch.Tensor:
        for row, (step, prompt, output) in self.rows.items():
            if step:
                only(logits[row], ((output or prompt or [0])[-1] + step) % self.size)
        return logits


if __name__ == "__main__":
    LLM("a/model", logits_processors=[Say]).generate("", DEMONSTRATION)
