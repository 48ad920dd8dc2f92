"""What a part says as it goes, in a file of JSON lines, so that it survives the part's being killed."""

import json
import os
from pathlib import Path
from typing import Any

VARIABLE = "LOGITSMITH_GPU_EVENTS"  # names the file
Event = dict[str, Any]


def emit(kind: str, **fields: Any) -> None:
    with open(os.environ[VARIABLE], "a", encoding="utf-8") as file:
        file.write(json.dumps({"kind": kind, **fields}) + "\n")


def read(path: Path) -> list[Event]:
    """A last line that was cut off is left out."""
    lines = path.read_text(encoding="utf-8").split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines]
