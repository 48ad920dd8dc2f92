"""The core of a step in Triton: `patch`, `survey`, `draw` and `describe` in that order, then `advance` to commit."""
