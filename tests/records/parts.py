"""Processors and a made-up model for the tests of records."""

import math
import zlib
from array import array

import torch

from logitsmith import DenseProcessor, Processor, Sampler

SIZE = 300


class Recorder(Processor):
    """Keeps all that it is shown of each token."""

    name = "recorder"
    observed_top = 3

    def observe_token(self, history, token):
        values = {name: getattr(token, name) for name in ("token_id", "logprob", "entropy", "log_z", "sampled_logprob")}
        token.keep({**values, "top": list(token.top.items()), "length": len(history.output_ids)})


class Cooler(Processor):
    """Each token's surprise sets the next step's temperature, so a lost record changes the tokens."""

    name = "cooler"

    class Config(Processor.Config):
        stop_at: int | None = None

    def edit(self, history, edits):
        edits.set(temperature=2 / (1 + (history.last_record or 0) % 3), top_k=40)

    def observe_token(self, history, token):
        token.keep((history.last_record or 0) - token.sampled_logprob)
        if len(history.output_ids) + 1 == self.config.stop_at:
            token.stop("long enough")


class Flatten(DenseProcessor):
    """Makes the tokens that are left equally likely, and notes what it saw."""

    name = "flatten"
    after_truncation = True

    @classmethod
    def apply(cls, logits, rows):
        for values, row in zip(logits, rows, strict=True):
            seen = {"left": int((values > -math.inf).sum()), "largest": float(values.softmax(0).max())}
            row.processor.note({**seen, "raw": float(row.raw_logits[0])})
        logits.zero_()


def sampler_with(*processors, **options):
    return Sampler(SIZE, processors=[Recorder, Cooler, Flatten, *processors], **options)


def logits_after(output, spread=2.0):
    generator = torch.Generator().manual_seed(zlib.crc32(array("i", output).tobytes()))
    return spread * torch.randn(SIZE, generator=generator)


def output_of(sampler, request_id):
    return sampler.snapshot(request_id).output_ids.tolist()


def run(sampler, request_id, steps):
    """Take that many steps, and return the whole output."""
    for _ in range(steps):
        step = sampler.step(logits_after(output_of(sampler, request_id))[None], [request_id])
        assert not step.errors
    return output_of(sampler, request_id)
