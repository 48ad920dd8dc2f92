"""What prompts and tokens' numbers look like as JSON, whether in a file, a log or a reply."""

import math

PROMPT_KEYS = ("prompt", "messages", "chat_template_kwargs", "output_ids")
STATS = ("logit", "entropy", "log_z", "log_z_temperature")  # what `stats` reports of each token


def finite_or_none(value: float | None) -> float | None:
    """JSON has no NaN or infinity."""
    return value if value is not None and math.isfinite(value) else None
