import subprocess
import sys

import pytest

from tests_hosts.sglang.server import environment


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"LOGITSMITH_SGLANG": "yes"}, "bad setting in LOGITSMITH_SGLANG"),
        ({"LOGITSMITH_SGLANG": "1", "LOGITSMITH_PROCESSORS": "absent.py:Mine"}, "cannot load the processor"),
    ],
)
def test_a_bad_setting_stops_the_start(tmp_path, variables, message):
    command = [sys.executable, "-c", "from sglang.srt.plugins import load_plugins; load_plugins()"]
    done = subprocess.run(command, env=environment(tmp_path) | variables, capture_output=True, text=True)
    assert done.returncode == 1 and message in done.stderr
