"""The `vllm_config` of a batch processor outside vLLM: the fields that a sampler can give truthfully."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from logitsmith.contracts import Vocabulary
from logitsmith.contracts.vocabulary import required_tokenizer
from logitsmith.params.errors import first_line

if TYPE_CHECKING:
    import torch

# Loaders quote a name that they cannot find, so this one explains itself.
_NO_NAME = "(the sampler's tokenizer has no name_or_path)"


class TokenizerName(str):
    """A name that carries its tokenizer, so that the alias's loaders need not read the files again."""

    tokenizer: Any


class Section:
    """A field that it lacks raises AttributeError with the cause, so `getattr` with a default works as well."""

    def __init__(self, path: str, lazy: dict[str, Callable[[], Any]] | None = None, /, **fields: Any) -> None:
        self._path, self._lazy = path, lazy or {}
        vars(self).update(fields)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # `copy` asks for such names before the object has any attribute
            raise AttributeError(name)
        if name not in self._lazy:
            raise AttributeError(f"{self._path}.{name} exists only inside vLLM")
        try:
            value = vars(self)[name] = self._lazy[name]()
        except ValueError as error:
            raise AttributeError(f"{self._path}.{name} {error}") from error
        return value


class ModelConfig(Section):
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        lazy: dict[str, Callable[[], Any]] = {
            **dict.fromkeys(("model", "served_model_name", "tokenizer"), self._name),
            "hf_config": self._read_hf_config,
            "hf_text_config": lambda: self.hf_config.get_text_config(),
            "max_model_len": lambda: self.hf_text_config.max_position_embeddings,
        }
        loading = {"revision": None, "tokenizer_revision": None, "tokenizer_mode": "auto", "trust_remote_code": False}
        super().__init__("vllm_config.model_config", lazy, runner_type="generate", skip_tokenizer_init=False, **loading)

    def get_vocab_size(self) -> int:
        return self._vocabulary.size

    def try_get_generation_config(self) -> dict[str, Any]:
        eos = list(self._vocabulary.eos_token_ids)
        return {"eos_token_id": eos} if eos else {}

    def _name(self) -> TokenizerName:
        tokenizer = required_tokenizer(self._vocabulary)
        name = TokenizerName(getattr(tokenizer, "name_or_path", None) or _NO_NAME)
        name.tokenizer = tokenizer
        return name

    def _read_hf_config(self) -> Any:
        if (name := str(self._name())) == _NO_NAME:
            raise ValueError("needs a tokenizer with a name_or_path")
        from transformers import AutoConfig

        try:
            return AutoConfig.from_pretrained(name, trust_remote_code=False, local_files_only=True)
        except (OSError, ValueError) as error:
            raise ValueError(f"cannot be read from {name!r}: {first_line(error)}") from error


class VllmConfig(Section):
    def __init__(self, vocabulary: Vocabulary, device: "torch.device", max_num_seqs: int) -> None:
        sizes = dict.fromkeys(("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size", "world_size"), 1)
        super().__init__(
            "vllm_config",
            model_config=ModelConfig(vocabulary),
            scheduler_config=Section("vllm_config.scheduler_config", max_num_seqs=max_num_seqs, async_scheduling=False),
            parallel_config=Section("vllm_config.parallel_config", rank=0, data_parallel_rank=0, **sizes),
            device_config=Section("vllm_config.device_config", device=device, device_type=device.type),
            speculative_config=None,
            additional_config={},
        )
