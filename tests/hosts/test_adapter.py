import pytest
import torch

from logitsmith import InvalidRequest, SamplingParams
from logitsmith.batch import BatchProcessor
from logitsmith.hosts.transformers import LogitsAdapter
from tests.hosts.parts import EOS, VOCAB, Checksum, FailAt, TopTwo, residue, tiny_model

CHECKED = SamplingParams(processors={"checksum": {}})


def adapt(params, inputs, **options):
    options = {"eos_token_ids": [EOS], "processors": [Checksum, FailAt, TopTwo]} | options
    return LogitsAdapter(params, inputs["input_ids"], inputs["attention_mask"], **options)


def stateless_checksum(prompts, width):
    def process(input_ids, scores):
        scores, copies = scores.clone(), len(scores) // len(prompts)
        for row, output in enumerate(input_ids[:, width:].tolist()):
            scores[row, torch.arange(VOCAB) % 5 != residue(prompts[row // copies], output)] = -torch.inf
        return scores.index_fill(1, torch.tensor([EOS]), -torch.inf)

    return process


@pytest.mark.parametrize("options", [{}, {"num_beams": 4, "num_return_sequences": 4}, {"do_sample": True}])
def test_a_stateful_processor_equals_one_that_rereads_the_history(tiny, prompts, inputs, options):
    def generate(processor):
        torch.manual_seed(0)
        return tiny.generate(**inputs, logits_processor=[processor], max_new_tokens=12, **options)

    expected = generate(stateless_checksum(prompts, inputs["input_ids"].shape[1]))
    adapter = adapt(CHECKED, inputs)
    assert torch.equal(generate(adapter), expected)
    assert torch.equal(generate(adapter), expected)


@pytest.mark.parametrize("assistance", ["model", "lookup"])
def test_assisted_decoding_changes_no_token(tiny, letters, assistance):
    inputs = letters("abcabcabc", return_tensors="pt")
    params = CHECKED.replace(presence_penalty=1, allowed_token_ids=range(60, 80))
    options = {"assistant_model": tiny_model(1)} if assistance == "model" else {"prompt_lookup_num_tokens": 3}
    plain, assisted = (
        tiny.generate(**inputs, logits_processor=[adapt(params, inputs)], max_new_tokens=20, **given)
        for given in ({}, options)
    )
    assert torch.equal(plain, assisted)


def test_a_failure_forces_eos_in_its_row_only(tiny, inputs):
    adapter = adapt([CHECKED, SamplingParams(processors={"fail_at": {"position": 2}}), CHECKED], inputs)
    output = tiny.generate(**inputs, logits_processor=[adapter], max_new_tokens=5)[:, -5:]
    assert (output == EOS).sum(1).tolist() == [0, 3, 0]
    assert adapter.errors == {1: "processor 'fail_at' failed: RuntimeError: as asked"}


def test_a_row_recovers_when_the_history_that_failed_is_taken_back(letters):
    inputs, (a, b) = letters("x", return_tensors="pt"), letters.encode("ab")
    adapter = adapt(SamplingParams(structured_outputs={"regex": "ab"}), inputs, tokenizer=letters)

    def left(*output):
        history = torch.cat([inputs["input_ids"], torch.tensor([output], dtype=torch.int64)], 1)
        return adapter(history, torch.zeros(1, VOCAB))[0].isfinite().nonzero().flatten().tolist()

    assert [left(), left(b), left(a), left(a, b)] == [[a], [EOS], [b], [EOS]]


@pytest.mark.parametrize("params", [SamplingParams(top_k=2), SamplingParams(processors={"top_two": {}})])
def test_shaped_rows_come_back_as_log_probabilities(params):
    ids, scores = torch.tensor([[0]]), torch.tensor([[2.0, 1.0, 0.0]])
    result = LogitsAdapter(params.replace(temperature=0.5), ids, processors=[TopTwo])(ids, scores)
    assert result[0].tolist() == pytest.approx([-0.126928, -2.126928, -torch.inf], abs=1e-5)
    assert scores.tolist() == [[2, 1, 0]]


def test_an_argmax_invariant_batch_processor_runs_though_nothing_else_shapes_the_row():
    class Doubler(BatchProcessor):
        def is_argmax_invariant(self):
            return True

        def update_state(self, batch_update):
            pass

        def apply(self, logits):
            return logits * 2

    ids, scores = torch.tensor([[0]]), torch.tensor([[2.0, 1.0, 0.0]])
    result = LogitsAdapter(SamplingParams(), ids, processors=[Doubler])(ids, scores)
    torch.testing.assert_close(result, (scores * 2).log_softmax(1))


def test_misuse_is_named(inputs):
    with pytest.raises(InvalidRequest, match="max_tokens: cannot be set in a LogitsAdapter"):
        adapt(SamplingParams(max_tokens=3), inputs)
    with pytest.raises(InvalidRequest, match="search: cannot run in generate"):
        LogitsAdapter(SamplingParams(search={"method": "beam"}), inputs.input_ids)
    LogitsAdapter(SamplingParams(prediction="a"), inputs.input_ids)  # it changes no result
    with pytest.raises(ValueError, match="made for other input_ids"):
        adapt(CHECKED, inputs)(inputs["input_ids"].flip(0), torch.zeros(3, VOCAB))
    failing = adapt(SamplingParams(processors={"fail_at": {"position": 0}}), inputs, eos_token_ids=[])
    with pytest.raises(RuntimeError, match="no EOS token to end it with"):
        failing(inputs["input_ids"], torch.zeros(3, VOCAB))
