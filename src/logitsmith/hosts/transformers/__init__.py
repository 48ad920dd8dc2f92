"""logitsmith inside transformers' `generate()`."""

from logitsmith.hosts.transformers.adapter import LogitsAdapter
from logitsmith.hosts.transformers.decoding import decode

__all__ = ["LogitsAdapter", "decode"]
