"""What V1 logits processors use from the rest of vLLM: its logger, its tokenizer loaders and a few small things."""

import logging
from functools import partialmethod
from typing import Any

from logitsmith.batch.engine_config import TokenizerName


class LLM:
    """Files import it for a demonstration under `__main__`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise RuntimeError("vLLM is not installed, and logitsmith's alias has no engine: use logitsmith.LLM")


class VLLMValidationError(ValueError):
    def __init__(self, message: str, *, parameter: str | None = None, value: Any = None) -> None:
        super().__init__(message)
        self.parameter, self.value = parameter, value


class Logger(logging.LoggerAdapter[logging.Logger]):
    """Adds vLLM's `warning_once` and its like."""

    _REMEMBERED = 128  # messages may hold a request's text, so they must not pile up

    def __init__(self, name: str) -> None:
        super().__init__(logging.getLogger(name))
        self._said: dict[tuple[Any, ...], None] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("logger"), name)

    def _once(self, level: int, message: str, *args: Any, scope: str = "local") -> None:
        if (key := (level, message, *args)) not in self._said:
            self._said[key] = None
            if len(self._said) > self._REMEMBERED:
                del self._said[next(iter(self._said))]
            self.log(level, message, *args)

    debug_once = partialmethod(_once, logging.DEBUG)
    info_once = partialmethod(_once, logging.INFO)
    warning_once = partialmethod(_once, logging.WARNING)
    error_once = partialmethod(_once, logging.ERROR)


def get_tokenizer(
    tokenizer_name: Any, *args: Any, revision: str | None = None, trust_remote_code: bool = False, **options: Any
) -> Any:
    """The sampler's own tokenizer for the name in its config, and transformers' for any other name."""
    if not isinstance(tokenizer_name, TokenizerName):
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(tokenizer_name, revision=revision, trust_remote_code=trust_remote_code)
    tokenizer = tokenizer_name.tokenizer
    if not hasattr(tokenizer, "convert_tokens_to_ids"):
        raise ValueError(f"needs a transformers tokenizer, and the sampler was given a {type(tokenizer).__name__}")
    return tokenizer


def tokenizer_from_config(model_config: Any, **options: Any) -> Any:
    return get_tokenizer(model_config.tokenizer)


def async_tensor_h2d(data: Any, device: Any = None, dtype: Any = None, out: Any = None) -> Any:
    import torch

    tensor = torch.as_tensor(data, dtype=dtype, device=device)
    return tensor if out is None else out.copy_(tensor)
