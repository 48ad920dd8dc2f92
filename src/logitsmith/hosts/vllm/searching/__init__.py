"""`search`: the caller runs the methods, and each of their jobs is one vLLM request whose tokens the worker draws."""
