"""Starts a child process. It is run as a script, and its arguments are the host's `sys.path`."""

import importlib.util
import sys

if __name__ == "__main__":
    sys.path[:] = sys.argv[1:]
    # The `__init__` files of these packages import torch and build pydantic's models, so they are not run.
    for name in ("logitsmith.params", "logitsmith.processors"):
        spec = importlib.util.find_spec(name)
        assert spec is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)

    from logitsmith.processors.grammar.child.server import main

    main()
