"""Loading a transformers model for the fast path or the slow one, and running it on a packed step."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from logitsmith.engine.model.attention import PackedBatch, packed_attention
from logitsmith.engine.model.cache import token_bytes
from logitsmith.engine.model.families import auto_class, is_packed, why_not_causal
from logitsmith.engine.model.linear import speed_up_few_tokens
from logitsmith.engine.model.probe import Abilities, probe
from logitsmith.engine.model.serial import SerialReader, reserved_positions
from logitsmith.kernels.devices import usable_device
from logitsmith.params.errors import first_line

DTYPES = ("auto", "float32", "bfloat16", "float16")
_CONTEXT_NAMES = ("max_position_embeddings", "max_seq_len", "max_target_positions")

transformers.AttentionInterface.register("logitsmith", packed_attention)


class Model:
    """A causal model and its tokenizer. What cannot be loaded, or run correctly, raises `ValueError`."""

    def __init__(self, name: str | os.PathLike[str], dtype: str | torch.dtype, device: str | torch.device) -> None:
        self.name = os.fspath(name)
        self.device = usable_device(device)
        dtype = _checked_dtype(dtype, self.device)
        self._checkpoint_config = config = _load_config(self.name)
        self.config = config.get_text_config(decoder=True)  # a multimodal checkpoint keeps it inside its own
        self.tokenizer = _load_tokenizer(self.name)
        self._module = _load_weights(self.name, config, dtype).to(self.device).eval()
        speed_up_few_tokens(self._module)
        self.dtype: torch.dtype = self._module.dtype
        self.serial: SerialReader | None = None  # on the slow path
        if is_packed(config):
            self.vocab_size: int = self.config.vocab_size
            self.token_bytes = token_bytes(self.config, self.dtype)  # of cache
        else:
            abilities = _causal_abilities(self.name, config, self._module)
            self.vocab_size, self.token_bytes = abilities.vocab_size, abilities.token_bytes
            self.serial = SerialReader(self._module, abilities.most_new_tokens)
            _warn_of_slow_path(self.name, config, abilities)

    @property
    def context(self) -> int | None:
        """None if the config states no limit, as is usual without position embeddings."""
        rope = getattr(self.config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":  # past this length one sequence would rescale the whole batch
            return int(rope["original_max_position_embeddings"])
        stated = [length for name in _CONTEXT_NAMES if (length := getattr(self.config, name, None))]
        return int(stated[0]) - reserved_positions(self._module) if stated else None

    @property
    def eos_token_ids(self) -> list[int]:
        """Chat models often name one EOS in the generation config and another in the tokenizer."""
        found: list[int] = []
        for source in (self.tokenizer, self._module.generation_config, self._checkpoint_config, self.config):
            ids = getattr(source, "eos_token_id", None)
            found += [ids] if isinstance(ids, int) else ids or []
        return [token_id for token_id in dict.fromkeys(found) if 0 <= token_id < self.vocab_size]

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
    if reason := why_not_causal(config):
        raise _not_causal(name, config, reason)
    return config


def _not_causal(name: str, config: Any, reason: str) -> ValueError:
    return ValueError(f"cannot run {name!r}: this {config.model_type!r} model is not a causal text model: {reason}")


def _load_tokenizer(name: str) -> Any:
    with _loading(name, "its tokenizer cannot be read"):
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        # Given no files, transformers makes a tokenizer of special tokens alone. This first use also fixes its
        # padding and truncation, after which threads can share it.
        tokenizer.encode("a")
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
            raise ValueError("it has no tokenizer files")
    return tokenizer


def _load_weights(name: str, config: Any, dtype: str) -> Any:
    attention: Any = None  # transformers' choice
    if is_packed(config):
        attention = {"text_config": "logitsmith"} if "text_config" in config.sub_configs else "logitsmith"
    options = {"attn_implementation": attention, "trust_remote_code": False, "output_loading_info": True}
    if (getattr(config, "quantization_config", None) or {}).get("quant_method") == "mxfp4":
        config.quantization_config["dequantize"] = True  # or transformers would download kernels and run them
    with _loading(name, "its weights cannot be read"):
        module, report = auto_class(config).from_pretrained(name, config=config, dtype=dtype, **options)
        if report["missing_keys"]:  # transformers would fill them with noise
            raise ValueError(f"{min(report['missing_keys'])} is missing")
    return module


def _causal_abilities(name: str, config: Any, module: Any) -> Abilities:
    with _loading(name, f"this {config.model_type!r} model fails on plain text"):
        abilities = probe(module)
    if not abilities.is_causal:
        raise _not_causal(name, config, "its logits depend on later tokens")
    return abilities


def _warn_of_slow_path(name: str, config: Any, abilities: Abilities) -> None:
    cache = "through transformers' own cache" if abilities.most_new_tokens else "from its start for every token"
    message = "%r (%s) runs on the slow path: the model reads one sequence at a time, %s, and without speculation"
    logging.getLogger("logitsmith.engine").warning(message, name, config.model_type, cache)


@contextmanager
def _loading(name: str, problem: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub, safetensors and tokenizers share no narrower base class
        raise ValueError(f"cannot load the model {name!r}: {problem} ({first_line(error)})") from error
