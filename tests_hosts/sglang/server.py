"""A live SGLang server on a CPU. The benchmark of hosts starts one too."""

import contextlib
import os
import tempfile
import time
from pathlib import Path

import psutil
import requests

from tests.manual import ROOT
from tests_hosts import processes

ON_A_CPU = ["--device=cpu", "--attention-backend=torch_native", "--dtype=float32", "--grammar-backend=llguidance"]


def environment(folder):
    """Without the first three, SGLang listens on every interface and probes an outside address to learn its own."""
    variables = {"SGLANG_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    variables["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{folder}/rendezvous"
    variables |= {"SGLANG_USE_CPU_ENGINE": "1", "TORCHDYNAMO_DISABLE": "1", "OMP_NUM_THREADS": "1"}
    variables |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    variables |= {"SGLANG_PYSPY_DUMP_BEFORE_CRASH": "0", "SGLANG_CUDA_COREDUMP_BEFORE_CRASH": "0"}
    variables["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(Path(__file__).with_name("stand_ins"))])
    return os.environ | variables


class Server:
    def __init__(self, url, process, log):
        self.url, self.process, self.log = url, process, log
        self._session = requests.Session()
        self._session.trust_env = False  # no proxy

    def post(self, path, body, **options):
        return self._session.post(self.url + path, json=body, timeout=300, **options)

    def generate(self, prompts, *sampling_params, **more):
        """One batch, with a dict of SGLang's parameters for each prompt."""
        body = {"input_ids": prompts[: len(sampling_params)], "sampling_params": sampling_params, **more}
        response = self.post("/generate", body)
        assert response.ok, response.text
        return response.json()

    def tokens(self, prompts, *sampling_params):
        return [reply["output_ids"] for reply in self.generate(prompts, *sampling_params)]

    def listening_addresses(self):
        parent = psutil.Process(self.process.pid)
        sockets = [each for one in (parent, *parent.children(recursive=True)) for each in one.net_connections()]
        return {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}

    def wait_until_it_listens(self):
        for _ in range(100):
            with contextlib.suppress(requests.ConnectionError):
                return self._session.get(f"{self.url}/model_info", timeout=60)
            time.sleep(0.1)
        raise AssertionError(self.log.read_text())


@contextlib.contextmanager
def running(model, variables, *flags):
    port = processes.free_port()
    arguments = ["-m", "sglang.launch_server", f"--model-path={model}", "--host=127.0.0.1", f"--port={port}"]
    arguments += [*ON_A_CPU, "--skip-server-warmup", "--context-length=512", "--max-total-tokens=8192", *flags]
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "log"
        with processes.serving(arguments, environment(folder) | variables, log) as process:
            server = Server(f"http://127.0.0.1:{port}", process, log)
            server.wait_until_it_listens()
            assert server.listening_addresses() == {"127.0.0.1"}
            yield server
            assert process.poll() is None and "logitsmith has met a fault" not in log.read_text(), log.read_text()[
                -9000:
            ]
