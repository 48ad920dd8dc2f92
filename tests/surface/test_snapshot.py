import re
from pathlib import Path

from tests.surface import snapshot

KEPT = snapshot.PATH.read_text("utf-8").splitlines()
MANUAL = "".join(path.read_text("utf-8") for path in (Path(__file__).parents[2] / "docs").glob("*.md"))
VLLMS_OWN = ("AdapterLogitsProcessor", "BatchProcessor", "BatchUpdate", "MoveDirectionality")  # vLLM documents these


def test_the_public_surface_is_as_recorded(tmp_path):
    now = snapshot.current(tmp_path).splitlines()
    gone, added = [line for line in KEPT if line not in now], [line for line in now if line not in KEPT]
    assert not gone, "\n".join(["These were public, and must keep working:", *gone, "New:", *added])
    assert not added, "\n".join(["If these are to be kept for good, run `python -m tests.surface.snapshot`:", *added])


def test_the_manual_names_every_public_name():
    paths = [match[0].split(".") for line in KEPT if (match := re.match(r"logitsmith\.[\w.]+", line))]
    words = set(re.findall(r"\w+", " ".join(re.findall(r"`[^`]+`", MANUAL.replace("```", "`")))))
    ours = [path for path in paths if path[-2] not in VLLMS_OWN and not path[-1].startswith("__")]
    assert [".".join(path) for path in ours if path[-1] not in words] == []
