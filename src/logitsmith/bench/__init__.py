"""The step benchmark: real rows, the standard workloads, and timing side by side."""
