import re
import threading

import pytest
import torch
import transformers

from logitsmith import InvalidRequest, Sampler, SamplingParams
from logitsmith.hosts.transformers import decode
from logitsmith.telemetry import JsonLinesSink, Telemetry, read_jsonl
from tests.hosts.parts import EOS, VOCAB, Checksum, FailAt, obeys_checksum, tiny_model

GREEDY = SamplingParams(temperature=0, max_tokens=12)

pytestmark = pytest.mark.filterwarnings("ignore:Using the model-agnostic default")


@pytest.fixture
def run(tiny, inputs):
    def generate(params, **options):
        output = tiny.generate(
            **inputs, custom_generate=decode, sampling_params=params, return_dict_in_generate=True, **options
        )
        output.tokens = [[detail.token_id for detail in row] for row in output.details]
        return output

    return generate


@torch.no_grad()
def alone(model, params, prompt, choice=0):
    """The same request with no padding, no cache and no neighbours."""
    sampler, output = Sampler(VOCAB, eos_token_ids=[EOS], processors=[Checksum]), []
    sampler.add(0, params, prompt_ids=prompt, choice=choice)
    while len(output) < params.max_tokens and EOS not in output:
        output += sampler.step(model(torch.tensor([prompt + output])).logits[:, -1], [0]).token_ids.tolist()
    return output


def test_greedy_equals_generate(tiny, inputs):
    ours = tiny.generate(**inputs, custom_generate=decode, sampling_params=GREEDY)
    assert torch.equal(ours, tiny.generate(**inputs, do_sample=False, max_new_tokens=12))


def test_each_padded_row_equals_its_solo_run(tiny, prompts, run):
    params = [
        SamplingParams(seed=1, top_p=0.9, max_tokens=30, processors={"checksum": {}}),
        SamplingParams(seed=2, repetition_penalty=2, max_tokens=4),
        SamplingParams(temperature=0, max_tokens=9, processors={"checksum": {}}),
    ]
    output = run(params, processors=[Checksum])
    assert output.tokens == [alone(tiny, *each) for each in zip(params, prompts, strict=True)]
    assert obeys_checksum(prompts[0], output.tokens[0])
    assert output.sequences[1, -30:].tolist() == output.tokens[1] + [EOS] * 26


def test_returned_sequences_are_the_choices_of_one_seed(tiny, prompts, run):
    params = SamplingParams(seed=3, max_tokens=5)
    expected = [alone(tiny, params, prompt, choice) for prompt in prompts for choice in range(2)]
    assert run(params, do_sample=True, num_return_sequences=2).tokens == expected


def test_set_seed_repeats_an_unseeded_run(run):
    def tokens(seed):
        transformers.set_seed(seed)
        return run(SamplingParams(max_tokens=5)).tokens

    assert tokens(1) == tokens(1) != tokens(2)


def test_max_new_tokens_caps_max_tokens(run):
    output = run(GREEDY, max_new_tokens=3)
    assert [len(row) for row in output.tokens] == [3] * 3
    assert output.finish_reasons == ["length"] * 3


def test_rows_stop_by_their_own_rules(run):
    eager = GREEDY.replace(logit_bias={EOS: 100})
    output = run(
        [eager.replace(min_tokens=2), eager.replace(ignore_eos=True), GREEDY.replace(stop_token_ids=range(256))]
    )
    assert [len(row) for row in output.tokens] == [3, 12, 1]
    assert output.finish_reasons == ["stop", "length", "stop"]


def test_stop_strings_and_grammars_use_the_tokenizer(letters, run):
    fixed = GREEDY.replace(structured_outputs={"regex": "ab-cd-e"})
    output = run([fixed.replace(stop="b-"), fixed.replace(stop="-", min_tokens=3), fixed], tokenizer=letters)
    assert letters.batch_decode(output.tokens) == ["ab-", "ab-cd-", "ab-cd-e<eos>"]


def test_the_callers_criteria_and_processors_apply(run):
    def second_row_ends(input_ids, scores):
        return torch.tensor([False, True, False])

    def only_seven(input_ids, scores):
        return scores.index_add(1, torch.tensor([7]), torch.full((3, 1), 100.0))

    output = run(GREEDY, stopping_criteria=[second_row_ends], logits_processor=[only_seven])
    assert output.tokens == [[7] * 12, [7], [7] * 12]


def test_the_models_sampling_defaults_are_ignored(inputs, run):
    model, params = tiny_model(), SamplingParams(seed=1, max_tokens=12)
    model.generation_config.update(do_sample=True, top_k=1, repetition_penalty=5.0)
    assert torch.equal(model.generate(**inputs, custom_generate=decode, sampling_params=params), run(params).sequences)


def test_scores_logits_and_details_describe_the_draw(run):
    output = run(SamplingParams(top_k=3, max_tokens=2, logprobs=0), output_scores=True, output_logits=True)
    assert output.scores[1].isfinite().sum(1).tolist() == [3, 3, 3]
    detail = output.details[2][1]
    assert detail.logprob == pytest.approx(output.logits[1][2].log_softmax(0)[detail.token_id].item(), abs=1e-5)


@pytest.mark.parametrize("params", [GREEDY.replace(structured_outputs={"regex": "abc"}), GREEDY.replace(n=2)])
def test_a_streamer_gets_the_text_and_is_always_ended(tiny, letters, params):
    streamer, pieces = transformers.TextIteratorStreamer(letters, skip_prompt=True, timeout=20), []
    reader = threading.Thread(target=lambda: pieces.extend([*streamer, "|"]))
    reader.start()
    try:
        inputs = letters("x", return_tensors="pt")
        tiny.generate(**inputs, custom_generate=decode, sampling_params=params, streamer=streamer, tokenizer=letters)
    except InvalidRequest:
        assert params.n == 2
    reader.join()
    assert "".join(pieces) == ("|" if params.n == 2 else "abc<eos>|")


def test_a_failure_ends_only_its_row(run):
    output = run([GREEDY, GREEDY.replace(processors={"fail_at": {"position": 2}}), GREEDY], processors=[FailAt])
    assert output.finish_reasons[1] == "error"
    assert output.errors == [None, "processor 'fail_at' failed: RuntimeError: as asked", None]
    plain = run(GREEDY).tokens
    assert output.tokens == [plain[0], plain[1][:2], plain[2]]


def test_a_callers_sampler_is_left_empty(prompts, run):
    sampler, params = Sampler(VOCAB, processors=[Checksum]), GREEDY.replace(processors={"checksum": {}})
    assert all(map(obeys_checksum, prompts, run(params, sampler=sampler).tokens))
    with pytest.raises(InvalidRequest, match="logit_bias"):
        run([params, params, GREEDY.replace(logit_bias={VOCAB: 1})], sampler=sampler)
    assert len(sampler) == 0


def test_a_callers_sampler_logs_each_rows_tokens(tmp_path, run):
    params = [GREEDY.replace(max_tokens=length, extra_args={"req_id": f"r{length}"}) for length in (5, 2, 3)]
    with Telemetry(JsonLinesSink(tmp_path / "log")) as telemetry:
        output = run(params, sampler=Sampler(VOCAB, telemetry=telemetry))
        traces = {trace.req_id: trace.token_ids.tolist() for trace in read_jsonl(tmp_path / "log")}
    assert traces == dict(zip(["r5", "r2", "r3"], output.tokens, strict=True))
    assert output.telemetry_lost == [0, 0, 0]


def test_an_encoder_decoder_model():
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=VOCAB, **sizes)).eval()
    params = GREEDY.replace(processors={"checksum": {}}, ignore_eos=True)
    output = model.generate(
        torch.tensor([[5, 6]]), custom_generate=decode, sampling_params=params, processors=[Checksum]
    )
    assert obeys_checksum([0], output[0, 1:].tolist())


@pytest.mark.parametrize(
    ("params", "options", "message"),
    [
        ([GREEDY], {}, "3 prompts but 1 sampling_params"),
        ({"top_p": 0.5}, {}, "must be logitsmith's SamplingParams"),
        (GREEDY, {"do_sample": True, "top_p": 0.5}, "top_p: belongs in sampling_params"),
        (None, {"do_sample": False}, "SamplingParams(temperature=0)"),
        (GREEDY, {"num_beams": 2}, "use LogitsAdapter"),
        (GREEDY.replace(stop="x"), {}, "stop: needs generate(tokenizer=...)"),
        (GREEDY.replace(prompt_logprobs=1), {}, "prompt_logprobs"),
        (GREEDY.replace(search={"method": "beam"}), {}, "search: cannot run in generate()"),
    ],
)
def test_what_cannot_be_honoured_is_refused(run, params, options, message):
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        run(params, **options)
