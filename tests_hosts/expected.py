"""What a request gives with no host: the tiny model run on the whole sequence, and a `Sampler` of its own."""

import dataclasses

import numpy as np
import pytest
import torch

from logitsmith import Sampler, SamplingParams
from logitsmith.telemetry import read_valkey
from tests.hosts import parts
from tests.hosts.parts import EOS, VOCAB

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NAMES = parts.PROCESSORS
# Each is longer than a step's budget, and its output crosses into a second block of the cache.
PROMPTS = [np.random.default_rng(length).integers(EOS, size=length).tolist() for length in (26, 27, 29, 30)]
_MODEL, _TOKENIZER = parts.tiny_model(), parts.tokenizer_with_end()


def _sampler(fields, prompt, output=()):
    sampler = Sampler(VOCAB, eos_token_ids=[EOS], tokenizer=_TOKENIZER, processors=NAMES)
    sampler.add(0, SamplingParams(**fields), prompt_ids=prompt, output_ids=output)
    return sampler


@torch.no_grad()
def logits(prompt, output):
    """The row from which each output token was drawn."""
    return _MODEL(torch.tensor([[*prompt, *output]])).logits[0, len(prompt) - 1 : -1]


def log_p(prompt, output):
    return float(logits(prompt, output).log_softmax(1)[range(len(output)), output].sum())


def tokens(prompt, fields):
    sampler, output = _sampler(fields, prompt), []
    while len(output) < fields.get("max_tokens", 10) and EOS not in output:
        output += sampler.step(logits(prompt, [*output, 0])[-1:], [0]).token_ids.tolist()
    return output


def distributions(prompt, output, fields):
    sampler, rows = _sampler(fields, prompt), logits(prompt, output)
    return sampler.probabilities(rows, [0], drafts={0: list(output)[:-1]})


def logged(req_id, **more):
    return {"req_id": req_id, "normalization_constants": True, "entropy": True, **more}


def check_log(valkey, req_id, prompt, output, temperature=1.0):
    """Read the list at once and delete it, as the format's readers do."""
    trace, rows = read_valkey(valkey.url, req_id, delete=True), logits(prompt, output).double()
    assert len(trace) == len(output)
    assert trace.log_z == pytest.approx(rows.logsumexp(1).numpy(), abs=1e-3)
    assert trace.log_z_temperature == pytest.approx((rows / temperature).logsumexp(1).numpy(), abs=1e-3)
    assert trace.entropy == pytest.approx(torch.special.entr(rows.softmax(1)).sum(1).numpy(), abs=1e-3)


def comparable(choice):
    """Without the values of its notes, whose probabilities are rounded differently in each host."""
    details = [dataclasses.replace(detail, notes=list(detail.notes)) for detail in choice.details]
    return dataclasses.replace(choice, details=details)
