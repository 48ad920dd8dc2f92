"""The V2 runner's real sampler and slots, given rows that a CPU engine never makes: drafts and warm-up."""

import inspect

import numpy as np
import pytest
import torch
import vllm

from logitsmith import Sampler, SamplingParams
from tests.hosts.parts import EOS, VOCAB, residue
from tests_hosts import expected
from tests_hosts.vllm import engines

PROMPT = [5, 6, 7]
FIELDS = {"temperature": 0.7, "presence_penalty": 0.5, "logit_bias": {3: 2.0}, "extra_args": {"checksum": 1}}


@pytest.fixture(scope="module")
def engine(tiny):
    with engines.running(tiny, engines.PROCESSORS, {"processors": expected.NAMES}) as engine:
        yield engine


@pytest.fixture
def admit(engine):
    states, sampler = engine.runner.req_states, engine.runner.sampler

    def add(name, fields, output=()):
        states.add_request(name, len(PROMPT), [*PROMPT, *output], 0, 20)
        sampler.add_request(states.req_id_to_index[name], vllm.SamplingParams(**fields))
        states.apply_staged_writes()
        sampler.apply_staged_writes()
        return states.req_id_to_index[name]

    with torch.inference_mode():
        yield add
    for name in list(states.req_id_to_index):
        states.remove_request(name)


def processed(engine, logits, *requests):
    """Each request is (slot, the position of its first row, the token fed at each of its rows)."""
    rows = [(slot, first + at, token, at) for slot, first, fed in requests for at, token in enumerate(fed)]
    slots, positions, fed, local = torch.tensor(rows).T.contiguous()
    mapping = np.array([slot for slot, _, _ in requests])
    lengths = np.array([first + len(fed) for _, first, fed in requests])
    arguments = (slots, torch.from_numpy(mapping), mapping, positions, fed.int(), local.int(), lengths)
    return engine.runner.sampler.apply_sampling_params(logits.clone(), *arguments)


def left(logits):
    """For each row, the residue that all its tokens share."""
    return [{token % 5 for token in row.isfinite().nonzero().flatten().tolist()} for row in logits]


def noise(rows):
    return torch.randn(rows, VOCAB, generator=torch.Generator().manual_seed(rows))


@pytest.mark.parametrize("more", [{}, {"logitsmith": {"typical_p": 0.5}}])
def test_a_resumed_request_has_the_right_logits_in_each_draft_row(engine, admit, more):
    fields, output, drafts = FIELDS | {"extra_args": {"checksum": 1, **more}}, [3, 9], [3, 11]
    plain, slot, logits = admit("plain", {"temperature": 0.5}), admit("ours", fields, output), noise(4)
    result = processed(engine, logits, (plain, 2, PROMPT[-1:]), (slot, 4, [output[-1], *drafts]))
    sampler = Sampler(VOCAB, eos_token_ids=[EOS], processors=expected.NAMES)
    sampler.add(0, SamplingParams(**fields), prompt_ids=PROMPT, output_ids=output)
    torch.testing.assert_close(result[1:].softmax(1), sampler.probabilities(logits[1:], [0], drafts={0: drafts}))
    torch.testing.assert_close(result[0], logits[0] / 0.5)


def test_drafts_commit_nothing(engine, admit):
    slot = admit("ours", {"extra_args": {"checksum": 1}})
    for drafts in ([1, 2], [4, 4], [1, 2]):
        wanted = [{residue(PROMPT, drafts[:count])} for count in range(3)]
        assert left(processed(engine, noise(3), (slot, 2, [PROMPT[-1], *drafts]))) == wanted
    engine.runner.req_states.all_token_ids.gpu[slot, 3:5] = torch.tensor([1, 8])  # one draft, then another token
    assert left(processed(engine, noise(1), (slot, 4, [8]))) == [{residue(PROMPT, [1, 8])}]


def test_rows_in_mid_prefill_and_of_slots_never_filled_are_left_alone(engine, admit):
    slot, logits = admit("ours", {"extra_args": {"checksum": 1}}), noise(2)
    assert torch.equal(processed(engine, logits, (slot, 1, [6]), (0, 0, [0])), logits)


def test_vllms_own_warm_up_passes(engine, admit):
    slot = admit("ours", {"extra_args": {"checksum": 1}})
    engine.runner._dummy_sampler_run(torch.zeros(engine.runner.max_num_reqs, 128))
    assert left(processed(engine, noise(1), (slot, 2, [7]))) == [{residue(PROMPT, [])}]


def test_the_methods_in_which_vllm_measures_memory_have_the_names_that_the_reserve_looks_for():
    from vllm.v1.worker.gpu_worker import Worker

    from logitsmith.hosts.vllm.reserve import START_UP

    assert tuple(inspect.unwrap(getattr(Worker, name)).__code__.co_name for name in START_UP) == START_UP
