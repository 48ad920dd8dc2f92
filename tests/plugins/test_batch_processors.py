"""Classes shaped for vLLM's V1 interface, inside `Sampler`."""

import itertools

import pytest
import torch

from logitsmith import InvalidRequest, SamplingParams
from logitsmith.batch import AdapterLogitsProcessor, LogitsProcessor, MoveDirectionality, process_dict_updates
from logitsmith.sampler.v1.driver import FIRST_CAPACITY
from logitsmith.testing import check_processor
from tests.plugins.parts import FALLING, GREEDY, dense, drawn_from, loaded, softmax, sparse, step, tokens, using
from tests.testing.specimens import Cycle


def target(token, **fields):
    return GREEDY.replace(extra_args={"target": token}, **fields)


class Table(LogitsProcessor):
    """Boosts `target`, through a tensor with a place for every row that there can be."""

    def __init__(self, vllm_config, device, is_pin_memory):
        shape = (vllm_config.scheduler_config.max_num_seqs, vllm_config.model_config.get_vocab_size())
        self.boosts, self.rows = torch.zeros(shape, device=device), {}

    def is_argmax_invariant(self):
        return False

    def update_state(self, batch_update):
        if process_dict_updates(self.rows, batch_update, lambda params, *_: (params.extra_args or {}).get("target")):
            self.boosts.zero_()[list(self.rows), list(self.rows.values())] = 100

    def apply(self, logits):
        return logits + self.boosts[: len(logits)] if self.rows else logits


class Wrapped(AdapterLogitsProcessor):
    def is_argmax_invariant(self):
        return False

    def new_req_logits_processor(self, params):
        def boost(prompt_ids, output_ids, logits):
            logits[(params.extra_args["target"] + len(prompt_ids) + len(output_ids)) % len(logits)] += 100
            return logits

        return boost if params.extra_args else None


@pytest.mark.parametrize("processor", [Table, Wrapped])
def test_classes_built_on_the_helpers_pass_the_kit(processor):
    assert check_processor(processor, [{"target": 1}, {"target": 2}], schedules=2).changed


def test_a_moved_request_keeps_its_state_and_its_old_row_is_clean():
    sampler = loaded([Table], a=GREEDY, b=target(3), d=target(2))
    assert tokens(sampler, "abd") == [0, 3, 2]
    sampler.remove("a")
    assert tokens(sampler, "db") == [2, 3]
    sampler.add("c", GREEDY)
    assert tokens(sampler, "dbc") == [2, 3, 0]


def test_a_swap_with_a_plain_row_and_then_a_replacement():
    sampler = loaded([Table], a=target(3), b=GREEDY)
    assert [tokens(sampler, "ab"), tokens(sampler, "ba")] == [[3, 0], [0, 3]]
    sampler.remove("a")
    sampler.add("a", GREEDY)
    assert tokens(sampler, "ba") == [0, 0]


def test_subsets_lone_prefills_and_discarded_samples():
    sampler = loaded([Cycle], a=target(0), b=target(1))
    assert tokens(sampler, "ab") == [0, 1]
    sampler.add("c", target(2), prompt_ids=[1, 1])
    assert tokens(sampler, "c", commit=False) == tokens(sampler, "c") == [2]
    assert [tokens(sampler, names) for names in ("abc", "ca", "b")] == [[1, 2, 3], [0, 2], [3]]


def test_rewinding_committing_and_resuming_reach_the_live_output():
    sampler = loaded([Cycle], a=target(0))
    assert [tokens(sampler, "a") for _ in range(3)] == [[0], [1], [2]]
    sampler.rewind("a", 2)
    assert tokens(sampler, "a") == [1]
    sampler.commit(["a"], [3])
    sampler.add("b", target(0), output_ids=[0, 1])
    assert tokens(sampler, "ab") == [3, 2]


def test_the_updates_are_those_that_vllm_would_send():
    updates = []

    class Listener(Table):
        def update_state(self, batch_update):
            updates.append(batch_update)

    sampler = loaded([Listener], eos=[3], a=GREEDY, b=GREEDY)
    sampler.add("c", target(1, stop_token_ids=[2]), prompt_ids=[2, 1], output_ids=[3])
    for names in ("abc", "abc", "cb", "bc"):
        step(sampler, names)
    first, steady, condensed, swapped = updates
    row, params, prompt, output = first.added[2]
    assert (first.batch_size, row, prompt, output) == (3, 2, [2, 1], [3, 0, 0, 0])
    assert (params.extra_args, params.eos_token_id, params.all_stop_token_ids) == ({"target": 1}, 3, {2, 3})
    assert steady is None
    assert (condensed.batch_size, condensed.moved) == (2, [(2, 0, MoveDirectionality.UNIDIRECTIONAL)])
    assert swapped.moved == [(0, 1, MoveDirectionality.SWAP)]


def test_it_may_use_up_its_own_copy_of_extra_args():
    class Consumer(Table):
        def update_state(self, batch_update):
            if process_dict_updates(self.rows, batch_update, lambda params, *_: params.extra_args["targets"].pop()):
                self.boosts.zero_()[list(self.rows), list(self.rows.values())] = 100

    params = GREEDY.replace(extra_args={"targets": [1, 2]})
    assert tokens(loaded([Consumer], a=params, b=params), "ab") == [2, 2]
    assert params.extra_args == {"targets": [1, 2]}


def test_a_batch_larger_than_max_num_seqs_is_served():
    sampler, ids = loaded([Table]), range(FIRST_CAPACITY + 1)
    for number in ids:
        sampler.add(number, target(number % 4))
    assert tokens(sampler, ids[:3]) == [0, 1, 2]
    assert tokens(sampler, ids) == [number % 4 for number in ids]


def test_an_idle_one_takes_no_row_off_the_fast_path(monkeypatch):
    sampler = loaded([Table, Wrapped], a=GREEDY, b=GREEDY)
    monkeypatch.setattr(type(sampler._backend), "export_with_masks", None)
    assert tokens(sampler, "ab") == [0, 0]


def test_an_idle_one_may_wake_at_any_step_and_in_any_shape():
    class Wakes(Table):
        def update_state(self, batch_update):
            self.awake = batch_update is None

        def apply(self, logits):
            return -logits if self.awake else logits

    sampler = loaded([Wakes], a=GREEDY, b=GREEDY)
    got = [tokens(sampler, names) for names in ("ab", "ba", "ba", "ab", "a", "a", "a")]
    assert got == [[0, 0], [0, 0], [3, 3], [0, 0], [0], [3], [3]]


@pytest.mark.parametrize(
    "negate",
    [
        lambda logits: -logits,
        lambda logits: logits.neg_(),
        lambda logits: torch.neg(logits, out=logits),
        lambda logits: torch.cat([-row[None] for row in logits]),
        lambda logits: torch.from_numpy(-logits.numpy()),
        lambda logits: logits.__setitem__(..., -logits),
    ],
)
def test_one_that_needs_no_arguments_sees_the_real_logits(negate):
    processor = type("Always", (Table,), {"apply": staticmethod(negate)})
    assert tokens(loaded([processor], a=GREEDY, b=GREEDY.replace(bad_words_ids=[[3]])), "ab") == [3, 2]


def test_an_invariant_one_comes_after_the_temperature_and_spares_greedy_rows():
    seen = []

    class Sharpen(Table):
        def is_argmax_invariant(self):
            return True

        def apply(self, logits):
            seen.append(logits[-1].tolist())
            return logits * 3

    sampler = loaded([Sharpen], a=GREEDY, b=SamplingParams(temperature=2))
    assert tokens(sampler, "a") == [0] and not seen
    assert tokens(sampler, "ab")[0] == 0 and seen == [[1.5, 1, 0.5, 0]]
    assert drawn_from(sampler, "b") == pytest.approx(softmax([4.5, 3, 1.5, 0]))


def test_it_takes_its_turn_among_dense_processors():
    negate, params = dense("negate", lambda logits, _: -logits), using("negate", base=target(1))
    assert [tokens(loaded(order, a=params), "a") for order in ([negate, Table], [Table, negate])] == [[1], [3]]


def test_validate_params_refuses_a_request():
    with pytest.raises(InvalidRequest, match="Cycle: target must be an integer"):
        loaded([Cycle], a=target("x"))


def test_its_exception_fails_the_rows_of_that_call_and_later_steps_recover():
    sampler = loaded([Table], a=target(1), x=target(99), b=target(2))
    errors = step(sampler, "ax").errors
    assert list(errors) == ["a", "x"] and "processor 'Table' failed: IndexError" in errors["a"]
    assert tokens(sampler, "xba") == [-1, 2, -1]


def test_a_row_that_fails_elsewhere_does_not_disturb_it():
    sampler = loaded([Cycle, sparse("bad", lambda *_: 1 / 0)], x=using("bad", base=target(3)), a=target(1))
    assert [tokens(sampler, "xa") for _ in range(3)] == [[-1, 1], [-1, 2], [-1, 3]]


def test_drafts_are_refused():
    with pytest.raises(ValueError, match="drafts cannot be used with a BatchProcessor"):
        loaded([Table], a=GREEDY).step(torch.tensor([FALLING] * 2), ["a"], drafts={"a": [1]})


def test_one_that_cannot_start_is_a_start_up_error():
    with pytest.raises(ValueError, match=r"cannot start the processor Incomplete: TypeError.*abstract"):
        loaded([type("Incomplete", (LogitsProcessor,), {})])


def test_a_first_step_that_is_thrown_away_leaves_no_trace():
    class CountsCalls(Wrapped):
        def new_req_logits_processor(self, params):
            calls = itertools.count(1)
            return lambda output_ids, logits: logits.roll(next(calls))

    sampler = loaded([CountsCalls], a=GREEDY, b=GREEDY)
    assert [tokens(sampler, "a", commit=False) for _ in range(3)] == [[1]] * 3
    assert [tokens(sampler, "ab") for _ in range(3)] == [[1, 1], [2, 2], [3, 3]]
