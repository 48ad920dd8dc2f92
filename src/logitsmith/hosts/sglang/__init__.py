"""logitsmith inside SGLang, which finds `register` through its plug-in entry point."""

import importlib
import os


def register() -> None:
    """SGLang calls every installed plug-in, so this imports nothing more until the operator asks for logitsmith."""
    if os.environ.get("LOGITSMITH_SGLANG", "") in ("", "0"):
        return
    try:
        importlib.import_module("logitsmith.hosts.sglang.hooks").register()
    except Exception as error:
        # SGLang would only log an exception, and then serve every request without its processors.
        raise SystemExit(f"logitsmith cannot start in SGLang (it needs 1.0 or later): {error}") from error
