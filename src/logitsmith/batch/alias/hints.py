"""What to tell someone whose processor could not import a part of vLLM."""

import linecache
import traceback

from logitsmith.batch.alias.install import is_standing_in
from logitsmith.batch.vllm_types import V1_MODULE, V2_MODULE

V2_ONLY = "is written for vLLM's V2 interface, and logitsmith runs only classes for V1, which have `update_state`"


def import_hint(error: BaseException) -> str:
    """A clause to put after the error's own text. Empty if the error is not about vLLM."""
    # Files often catch the error to raise one of their own.
    failed = next(filter(_is_about_vllm, (error, error.__cause__, error.__context__)), None)
    if not isinstance(failed, ImportError):
        return ""
    source = _source_that_raised(failed)
    if V2_MODULE in source and V1_MODULE not in source:
        return f"; it {V2_ONLY}"
    if is_standing_in():
        return "; the alias has only what V1 logits processors commonly import, so this one needs vLLM installed"
    if isinstance(failed, ModuleNotFoundError) and f"{V1_MODULE}.".startswith(f"{failed.name}."):
        return "; set LOGITSMITH_ALIAS_V1=1 to supply it, or call logitsmith.batch.alias_vllm()"
    return ""


def _is_about_vllm(error: BaseException | None) -> bool:
    return isinstance(error, ImportError) and (error.name or "").partition(".")[0] == "vllm"


def _source_that_raised(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    return "".join(linecache.getlines(frames[-1].filename)) if frames else ""
