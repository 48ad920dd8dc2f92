"""The fused CPU kernel, written in Numba with explicit vectors."""
