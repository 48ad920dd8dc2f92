"""From parameters to a sequence: the checks, the slow preparation, and what the kernels will read."""
