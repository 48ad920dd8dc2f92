"""A made-up model, a processor of every kind, and decode loops with and without drafts."""

import random
import zlib
from array import array

import torch

from logitsmith import DenseProcessor, Processor, Sampler, SamplingParams
from tests.processors.toy import byte_level
from tests.records.parts import Cooler, Flatten, Recorder

TOKENIZER = byte_level()
SIZE = TOKENIZER.get_vocab_size() + 3
EOS = TOKENIZER.token_to_id("<eos>")
LETTERS = list(b"abcdef")  # the likely tokens: few, so that the output repeats itself
PROMPT = list(b"abcab")


class Dice(Processor):
    """Sparse, with random numbers and a note."""

    name = "dice"

    def edit(self, history, edits):
        token = LETTERS[int(history.random() * len(LETTERS))]
        edits.bias({token: 2.0})
        self.note(token)


class Sum(Processor):
    """Stateful, with no `rollback`."""

    name = "sum"

    def __init__(self):
        self.total = 0

    def accept(self, token_id):
        self.total += token_id
        self.note(self.total)

    def edit(self, history, edits):
        edits.ban([LETTERS[self.total % len(LETTERS)]])


class Echo(DenseProcessor):
    """Dense, and observing."""

    name = "echo"

    @classmethod
    def apply(cls, logits, rows):
        for values, row in zip(logits, rows, strict=True):
            values[[*row.history.prompt_ids, *row.history.output_ids][-2]] += 1.5

    def observe_token(self, history, token):
        token.keep(token.logprob_before_apply)


def on(*names, **configs):
    return {"processors": {name: {} for name in names} | configs}


PENALTIES = {"repetition_penalty": 1.3, "frequency_penalty": 0.2, "presence_penalty": 0.3}
THINKING = {"thinking_start": LETTERS[:1], "thinking_end": [list(b"xy")], "thinking_token_budget": 5}
KINDS = {
    "greedy": {"temperature": 0, **PENALTIES},
    "temperature": {"temperature": 1.3, "logprobs_mode": "temperature"},
    "top_k": {"top_k": 4, "logprobs_mode": "processed"},
    "top_p": {"top_p": 0.8, "return_sampling_mask": True},
    "min_p": {"min_p": 0.1, "temperature": 1.5, "temperature_last": True},
    "typical_p": {"typical_p": 0.7},
    "cutoffs": {"epsilon_cutoff": 0.01, "eta_cutoff": 0.02, "top_n_sigma": 3},
    "dynatemp": {"dynatemp_range": 0.5, "logprobs_mode": "temperature"},
    "xtc": {"xtc_probability": 0.5},
    "penalties": {**PENALTIES, "logit_bias": {LETTERS[0]: 1}},
    "window": {**PENALTIES, "penalty_last_n": 3},
    "masks": {"allowed_token_ids": LETTERS, "bad_words_ids": [LETTERS[:2]], "no_repeat_ngram_size": 3},
    "phrases": {"banned_phrases": ["ab", "cd"]},
    "min_tokens": {"min_tokens": 9, "logit_bias": {EOS: 20}},
    "stop_token": {"stop_token_ids": LETTERS[:1], "min_tokens": 5},
    "grammar": {"structured_outputs": {"regex": "([a-c]{2}[d-f]){4}"}},
    "dry": {"dry_multiplier": 2, "dry_allowed_length": 1},
    "thinking": {**THINKING, "after_thinking": {"temperature": 0}},
    "mirostat": {"mirostat": 2, "mirostat_tau": 1.5, "mirostat_eta": 0.5},
    "late_mirostat": {"mirostat": 2, "mirostat_tau": 1.5, "eta_cutoff": 0.001},
    "adaptive_p": {"adaptive_target": 0.3, "min_p": 0.05},
    "confidence": {"confidence_stop": {"threshold": 100, "window": 7, "top": 3}},
    "loop": {"top_k": 2, "repetition_detection": {"max_pattern_size": 2, "min_count": 2}},
    "sparse": on("dice"),
    "stateful": on("sum"),
    "dense": on("echo", "flatten") | {"top_k": 3, "logprobs_mode": "processed"},
    "observing": on("recorder", cooler={"stop_at": 10}),
}


def params_of(kind, seed=0, **fields):
    return SamplingParams(**{"seed": seed, "logprobs": 3, "stats": True, **KINDS[kind], **fields})


def sampler_with(requests, *processors, **options):
    classes = [Dice, Sum, Echo, Recorder, Cooler, Flatten, *processors]
    sampler = Sampler(SIZE, eos_token_ids=EOS, tokenizer=TOKENIZER, processors=classes, **options)
    for request_id, params in requests.items():
        sampler.add(request_id, params, prompt_ids=PROMPT)
    return sampler


def model(output):
    row = torch.randn(SIZE, generator=torch.Generator().manual_seed(zlib.crc32(array("i", output).tobytes())))
    row[LETTERS] += 6
    return row


def rows_for(outputs, drafts):
    """The model's rows for the requests in `outputs`, in their order."""
    owned = [(output, drafts.get(request_id, [])) for request_id, output in outputs.items()]
    return torch.stack([model([*output, *own[:depth]]) for output, own in owned for depth in range(len(own) + 1)])


def output_of(sampler, request_id):
    return sampler.snapshot(request_id).output_ids.tolist()


def records_of(sampler, request_id):
    return {name: list(records) for name, records in sampler.snapshot(request_id).records.items()}


def has_ended(params, output):
    return bool(output) and (output[-1] in params.stop_token_ids or (output[-1] == EOS and not params.ignore_eos))


def ordinary_run(sampler, requests, length):
    """Each request's details, and the reasons for which processors stopped any."""
    details, stopped = {request_id: [] for request_id in requests}, {}
    while outputs := _unfinished(requests, details, stopped, length):
        step = sampler.step(rows_for(outputs, {}), list(outputs))
        assert not step.errors
        stopped |= step.stopped
        for row, request_id in enumerate(outputs):
            details[request_id].append(step.detail(row))
    return details, stopped


def drafted_run(sampler, requests, length, expected, seed=0):
    """As `ordinary_run`, with drafts that are mostly the `expected` details' tokens. Also how many were accepted."""
    details, stopped, chance, accepted = {request_id: [] for request_id in requests}, {}, random.Random(seed), 0
    while outputs := _unfinished(requests, details, stopped, length):
        outputs, drafts = dict(chance.sample(list(outputs.items()), len(outputs))), {}
        for request_id, output in outputs.items():
            count = min(chance.randrange(5), length - len(output) - 1)
            right = [*(each.token_id for each in expected[request_id][len(output) :]), *LETTERS][:count]
            drafts[request_id] = [token if chance.random() < 0.8 else chance.randrange(SIZE) for token in right]
        done = sampler.verify(rows_for(outputs, drafts), list(outputs), drafts)
        assert not done.errors
        assert done.token_ids == [[each.token_id for each in own] for own in done.details]
        stopped |= done.stopped
        for request_id, own in zip(outputs, done.details, strict=True):
            details[request_id] += own
            accepted += len(own) - 1
    return details, stopped, accepted


def _unfinished(requests, details, stopped, length):
    outputs = {request_id: [each.token_id for each in own] for request_id, own in details.items()}
    return {
        request_id: output
        for request_id, output in outputs.items()
        if len(output) < length and request_id not in stopped and not has_ended(requests[request_id], output)
    }
