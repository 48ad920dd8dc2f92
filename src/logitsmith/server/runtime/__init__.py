"""Serving requests: HTTP input and output, the bounded queue, the thread that steps the engine, and metrics."""
