"""One command for all that needs a CUDA device. See docs/gpu.md."""
