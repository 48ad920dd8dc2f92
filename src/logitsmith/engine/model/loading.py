"""Loading a transformers model, and running it on a packed step."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from logitsmith.engine.model.attention import PackedBatch, packed_attention
from logitsmith.engine.model.linear import speed_up_few_tokens
from logitsmith.kernels.devices import usable_device
from logitsmith.params.errors import first_line

# Models whose layers mix tokens only through `AttentionInterface` and tell it their window and soft cap. Anything
# else (recurrent layers, ALiBi, attention sinks, a window that lives in the mask) would run and give wrong text.
ARCHITECTURES = (
    *("gemma", "gemma2", "gemma3_text", "gpt2", "gpt_neox", "granite", "llama", "mistral", "mixtral"),
    *("olmo2", "phi", "phi3", "qwen2", "qwen3", "qwen3_moe", "smollm3", "starcoder2"),
)
DTYPES = ("auto", "float32", "bfloat16", "float16")

transformers.AttentionInterface.register("logitsmith", packed_attention)


class Model:
    """A causal model and its tokenizer. What cannot be loaded, or run correctly, raises `ValueError`."""

    def __init__(self, name: str | os.PathLike[str], dtype: str | torch.dtype, device: str | torch.device) -> None:
        self.name = os.fspath(name)
        self.device = usable_device(device)
        dtype = _checked_dtype(dtype, self.device)
        self.config = _load_config(self.name)
        self.tokenizer = _load_tokenizer(self.name)
        self._module = _load_weights(self.name, self.config, dtype).to(self.device).eval()
        speed_up_few_tokens(self._module)
        self.dtype: torch.dtype = self._module.dtype

    @property
    def context(self) -> int:
        rope = getattr(self.config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":  # past this length one sequence would rescale the whole batch
            return int(rope["original_max_position_embeddings"])
        return int(self.config.max_position_embeddings)

    @property
    def eos_token_ids(self) -> list[int]:
        """Chat models often name one EOS in the generation config and another in the tokenizer."""
        found: list[int] = []
        for source in (self.tokenizer, self._module.generation_config, self.config):
            ids = getattr(source, "eos_token_id", None)
            found += [ids] if isinstance(ids, int) else ids or []
        return [token_id for token_id in dict.fromkeys(found) if 0 <= token_id < self.config.vocab_size]

    @torch.inference_mode()
    def logits(self, batch: PackedBatch, rows: list[int]) -> torch.Tensor:
        """Run the step, fill the cache, and return [row, vocabulary] for these of its packed tokens."""
        output = self._module(
            input_ids=batch.token_ids[None],
            position_ids=batch.positions[None],
            logits_to_keep=torch.tensor(rows, dtype=torch.int64, device=self.device),
            use_cache=False,
            packed=batch,
        )
        logits: torch.Tensor = output.logits[0]
        return logits


def _checked_dtype(dtype: str | torch.dtype, device: torch.device) -> str:
    name = str(dtype).removeprefix("torch.")
    if name not in DTYPES:
        raise ValueError(f"dtype: must be one of {', '.join(DTYPES)}, got {name!r}")
    # Most CPUs emulate 16-bit arithmetic, several times slower than float32.
    return "float32" if name == "auto" and device.type == "cpu" else name


def _load_config(name: str) -> Any:
    with _loading(name, "it is not a folder with a config.json, or a model that the hub will serve"):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    layers = set(getattr(config, "layer_types", None) or ())
    is_plain_granite = config.model_type == "granitemoehybrid" and layers <= {"attention", "full_attention"}
    if config.model_type not in ARCHITECTURES and not is_plain_granite:
        known = ", ".join(ARCHITECTURES)
        raise ValueError(f"cannot run {name!r}: its architecture is {config.model_type!r}; the engine runs {known}")
    if getattr(config, "use_bidirectional_attention", False) or getattr(config, "is_causal", True) is False:
        raise ValueError(f"cannot run {name!r}: this {config.model_type!r} model's attention is not causal")
    return config


def _load_tokenizer(name: str) -> Any:
    with _loading(name, "its tokenizer cannot be read"):
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        # Given no files, transformers makes a tokenizer of special tokens alone. This first use also fixes its
        # padding and truncation, after which threads can share it.
        tokenizer.encode("a")
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
            raise ValueError("no tokenizer files")
    return tokenizer


def _load_weights(name: str, config: Any, dtype: str) -> Any:
    with _loading(name, "its weights cannot be read"):
        loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
            name, config=config, dtype=dtype, attn_implementation="logitsmith", output_loading_info=True
        )
        module, report = loaded
        if report["missing_keys"]:  # transformers would fill them with noise
            raise ValueError(f"{min(report['missing_keys'])} is missing")
    return module


@contextmanager
def _loading(name: str, problem: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub, safetensors and tokenizers share no narrower base class
        raise ValueError(f"cannot load the model {name!r}: {problem} ({first_line(error)})") from error
