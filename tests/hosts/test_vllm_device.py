"""Both routes on a stand-in GPU: how often a step waits, how much memory it takes, and what it compiles."""

import contextlib
import importlib.util
import logging
from types import SimpleNamespace

import pytest
import torch

from tests.hosts.fake_vllm import install, stages
from tests.hosts.fake_vllm.full_batch import FullBatch
from tests.hosts.parts import EOS, obeys_checksum
from tests.hosts.request_table import LONG, SEEDED_CONTROLS, ours
from tests.kernels.stand_in import CUDA, MIB, StandIn

ROWS, VOCABULARY = 1024, 128_256
PLAIN = [
    {"top_p": 0.9, "presence_penalty": 1, "logprobs": 2},
    {"temperature": 0, "repetition_penalty": 1.3, "min_tokens": 2, "logit_bias": {7: 1}},
]
HANDOVERS = {
    "logits": {"extra_args": {"checksum": 1}},
    "distribution": {"temperature": 0.7} | ours(typical_p=0.5),
    "token": {"top_p": 0.9} | ours(typical_p=0.5),
}
DENSE = {"top_p": 0.9, "extra_args": {"top_two": 1}}
FAILING = {"extra_args": {"fail_at": {"position": 2}}}

needs_triton = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs Triton")


@contextlib.contextmanager
def stand_in(backend="portable", **options):
    device = StandIn(**options)
    with device.installed(), device.recording_triton() if backend == "triton" else contextlib.nullcontext():
        yield device


@pytest.fixture
def no_fault(caplog):
    """With no values every row's status reads as sound, so only the log shows that a row was skipped for a fault."""
    caplog.set_level(logging.DEBUG, "logitsmith")
    yield
    assert not [record for record in caplog.get_records("call") if record.exc_info or record.levelno > logging.INFO]


def on_device(route, runner, backend="portable", **options):
    return install.running(route, runner, {"backend": backend}, device=CUDA, is_async=True, **options)


def churn(engine, kinds):
    """Requests come, go and are preempted at different steps, and some prompts are read in chunks."""
    fields = [kinds[at % len(kinds)] | {"seed": at, "max_tokens": 3 + at % 3} for at in range(6)]
    return engine.tokens([prompt[: 5 + 4 * at] for at, prompt in enumerate(LONG + LONG[:2])], *fields, preempt_at=[2])


def waits_by_step(engine, device):
    """Fills the list that it returns. As under async scheduling, each step starts while the last is unfinished."""
    execute, ends, waits = engine.worker.execute_model, [device.queued] * 2, []

    def step(scheduler_output):
        device.finished, device.waits = max(device.finished, ends[-2]), []
        execute(scheduler_output)
        ends.append(device.queued)
        waits.append(device.waits)

    engine.worker.execute_model = step
    return waits


@pytest.mark.parametrize("runner", ["V1", "V2"])
@pytest.mark.parametrize("backend", ["portable", pytest.param("triton", marks=needs_triton)])
def test_the_worker_never_waits(runner, backend):
    kinds = [*PLAIN, {"logprob_token_ids": [3]}, *([HANDOVERS["token"]] if backend == "portable" else [])]
    with stand_in(backend) as device, on_device("Worker", runner, backend) as engine:
        waits = waits_by_step(engine, device)
        outputs = churn(engine, kinds)
    assert len(waits) > 10 and not any(waits)
    if backend == "portable":  # Triton's launches are not run
        with install.running("Worker", runner) as engine:
            assert outputs == churn(engine, kinds)


@pytest.mark.parametrize(
    ("runner", "drafts", "backend"),
    [("V1", 0, "portable"), ("V2", 2, "portable"), pytest.param("V2", 0, "triton", marks=needs_triton)],
)
def test_processors_waits_at_most_twice_in_a_mixed_batch_of_slices(monkeypatch, runner, drafts, backend):
    """On the V1 runner, the first wait, for the last tokens, is vLLM's own."""
    monkeypatch.setattr("logitsmith.sampler.pipeline.pipeline.SLICE_LOGITS", 1)
    kinds = [HANDOVERS["token"], *HANDOVERS.values(), FAILING, {"top_p": 0.9, "temperature": 0.7} | ours(top_n_sigma=2)]
    with stand_in(backend) as device, on_device("Processors", runner, backend, drafts=drafts) as engine:
        waits = waits_by_step(engine, device)
        outputs = churn(engine, kinds)
    assert max(map(len, waits)) == (1 if runner == "V1" else 2), max(waits, key=len)
    if backend == "portable":
        with install.running("Processors", runner, drafts=drafts) as engine:
            assert outputs == churn(engine, kinds)


def test_the_worker_logs_a_fault_on_the_device_by_the_end_and_never_waits_for_it(monkeypatch, caplog):
    model = stages.logits_after
    with stand_in() as device, on_device("Worker", "V1") as engine:
        monkeypatch.setattr(stages, "logits_after", lambda histories: model(histories).fill_(torch.nan))
        waits = waits_by_step(engine, device)
        assert engine.tokens([[1]], {}) == [[EOS]]
    assert not any(waits) and "forced to EOS: 'the logits hold NaN" in caplog.text


def test_the_worker_takes_many_rows_where_they_lie_and_leaves_the_logits_as_they_were(monkeypatch):
    """vLLM's own sampler scores the logits after us, for the request that names tokens."""
    monkeypatch.setattr("logitsmith.sampler.pipeline.pipeline.SLICE_LOGITS", 1)
    fields = [FAILING | {"ignore_eos": True}, PLAIN[0], DENSE | {"logprobs": 1}, {"logprob_token_ids": [3]}]
    fields = [own | {"seed": 1, "max_tokens": 6} for own in fields]
    with stand_in(), on_device("Worker", "V1") as engine:
        outputs = engine.complete([[1], [2], [3], [4]], *fields)
    with install.running("Worker", "V1") as engine:
        for output, wanted in zip(outputs, engine.complete([[1], [2], [3], [4]], *fields), strict=True):
            assert output.token_ids == wanted.token_ids
            assert output.logprobs == [pytest.approx(each, abs=1e-4) for each in wanted.logprobs]


@pytest.mark.parametrize(
    ("route", "backend", "kinds"),
    [
        *(pytest.param("Processors", "portable", [own], id=f"Processors-{name}") for name, own in HANDOVERS.items()),
        pytest.param("Worker", "portable", PLAIN[:1], id="Worker-portable"),
        pytest.param("Worker", "portable", [DENSE | {"top_p": 1}], id="Worker-dense"),
        pytest.param("Worker", "triton", [*PLAIN * 15, HANDOVERS["token"]], id="Worker-triton", marks=needs_triton),
    ],
)
def test_a_full_batch_fits_in_the_memory_that_is_held_at_start_up(no_fault, route, backend, kinds):
    with stand_in(backend, has_values=False) as device, install.installed():
        logits = torch.empty(ROWS, VOCABULARY, device=CUDA)
        batch = FullBatch(route, {"backend": backend}, ROWS, VOCABULARY, CUDA)
        batch.admit(ROWS, kinds)
        assert device.allocated - logits.nbytes == 256 * MIB
        device.capacity, device.peak = device.allocated, 0  # vLLM's KV cache has taken all the rest
        batch.step(logits)
    assert 16 * MIB < device.peak - logits.nbytes <= 256 * MIB


def test_an_old_plug_in_has_room_for_its_copies_of_the_whole_batch(no_fault):
    settings = {"processors": ["tests.hosts.old_plug_in:CountByMaxTokens"]}
    with stand_in(has_values=False) as device, install.installed():
        logits = torch.empty(ROWS // 2, VOCABULARY, device=CUDA)
        batch = FullBatch("Processors", settings, len(logits), VOCABULARY, CUDA)
        batch.admit(len(logits), [{"extra_args": {"count": True}}])
        device.capacity, device.peak = device.allocated, 0
        batch.step(logits)
    assert device.peak - logits.nbytes > 256 * MIB


@pytest.mark.parametrize("route", ["Processors", "Worker"])
def test_the_memory_is_held_through_vllms_own_warm_up_and_its_lack_is_not_a_stop(route):
    with stand_in() as device, on_device(route, "V2") as engine:
        assert device.allocated >= 256 * MIB
        assert obeys_checksum([1], *engine.tokens([[1]], HANDOVERS["logits"] | {"max_tokens": 2}))
        assert device.allocated < MIB
        device.capacity = device.allocated + 8192  # room for vLLM's logits, and not for our copies of them
        with pytest.raises(torch.OutOfMemoryError) as raised:
            engine.tokens([[1]], HANDOVERS["token"])
    assert any("portable" in str(entry.path) for entry in raised.traceback)


@needs_triton
@pytest.mark.parametrize(("route", "dtype"), [("Processors", torch.float32), ("Worker", torch.bfloat16)])
def test_no_step_needs_a_build_of_a_kernel_that_the_warm_up_did_not(no_fault, route, dtype):
    """Triton specialises on dtypes, strides and addresses. With 600 rows, `Worker` launches in slices."""
    size, kinds = 100_001, [{"logprobs": 16}, PLAIN[0] | ours(no_repeat_ngram_size=1)]
    with stand_in("triton", has_values=False) as device, install.installed():
        batch = FullBatch(route, {"backend": "triton"}, ROWS, size, CUDA, dtype)
        built = set(device.launches)
        for rows, width in ((2, size), (3, 100_032), (17, size), (600 if route == "Worker" else 33, 100_032)):
            device.launches = []
            batch.admit(rows, kinds)
            batch.step(torch.empty(rows, width, dtype=dtype, device=CUDA))
            assert device.launches and set(device.launches) <= built


@pytest.mark.parametrize(("route", "most"), [("Processors", 2), ("Worker", 0)])
def test_a_second_rank_adds_no_wait(monkeypatch, route, most):
    calls = []
    group = SimpleNamespace(world_size=2, is_first_rank=True, is_last_rank=True, cpu_group="cpu")
    group.broadcast = lambda tensor, src: calls.append(tensor.is_cuda)
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda tensor, _, group: calls.append(tensor.is_cpu))
    state = {
        "model_parallel_is_initialized": lambda: True,
        "get_tp_group": lambda: group,
        "get_pp_group": lambda: group,
    }
    monkeypatch.setitem(install._MODULES, "vllm.distributed.parallel_state", state)
    with stand_in() as device, on_device(route, "V2") as engine:
        waits, calls[:] = waits_by_step(engine, device), []
        engine.tokens([[1]], HANDOVERS["token"] | {"max_tokens": 3, "ignore_eos": True})
    assert calls == [True] * 3 and max(map(len, waits)) == most


@pytest.mark.parametrize(("route", "runner"), [("Processors", "V2"), ("Worker", "V1")])
def test_records_and_stops_give_what_they_give_on_the_cpu(route, runner):
    prompts, fields = zip(*((each.prompt[-8:], each.vllm_fields) for each in SEEDED_CONTROLS), strict=True)
    with stand_in(), on_device(route, runner) as engine:
        outputs = engine.tokens(prompts, *fields, preempt_at=[2])
    with install.running(route, runner) as engine:
        assert outputs == engine.tokens(prompts, *fields, preempt_at=[2])
