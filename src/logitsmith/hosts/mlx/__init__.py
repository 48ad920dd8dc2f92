"""logitsmith inside mlx-lm."""

import sys
from typing import TYPE_CHECKING

from logitsmith.hosts.common.optional import lazy_names

if TYPE_CHECKING:
    from logitsmith.hosts.mlx.adapter import LogitsAdapter
    from logitsmith.hosts.mlx.generation import generate

__all__ = ["LogitsAdapter", "generate"]
# mlx-lm asks for MLX itself only on macOS.
_INSTALL = "pip install mlx-lm" if sys.platform == "darwin" else "pip install mlx-lm 'mlx[cpu]'"
__getattr__ = lazy_names(__name__, {"LogitsAdapter": "adapter", "generate": "generation"}, "mlx_lm", _INSTALL)
