"""Processors made on the spot, and short ways to drive a sampler."""

import sys

import torch

from logitsmith import DenseProcessor, Processor, Sampler, SamplingParams

GREEDY = SamplingParams(temperature=0)
FALLING = [3.0, 2.0, 1.0, 0.0]


def sparse(name, edit, **members):
    """A processor whose `edit` is `edit(history, edits)`."""
    return type(name.title(), (Processor,), {"name": name, "edit": staticmethod(edit), **members})


def dense(name, apply, **members):
    """A dense processor whose `apply` is `apply(logits, rows)`."""
    return type(name.title(), (DenseProcessor,), {"name": name, "apply": staticmethod(apply), **members})


def using(*names, base=GREEDY, **fields):
    return base.replace(processors={name: {} for name in names}, **fields)


def loaded(processors, size=4, eos=(), **requests):
    """A sampler that holds a request for each keyword."""
    sampler = Sampler(size, eos_token_ids=eos, processors=processors)
    for name, params in requests.items():
        sampler.add(name, params)
    return sampler


def step(sampler, names, row=FALLING, **options):
    """One step of the requests whose one-letter names are given, with the same logits for all."""
    return sampler.step(torch.tensor([row] * len(names)), list(names), **options)


def tokens(sampler, names, row=FALLING, **options):
    return step(sampler, names, row, **options).token_ids.tolist()


def drawn_from(sampler, name, row=FALLING):
    return sampler.probabilities(torch.tensor([row]), [name])[0].tolist()


def softmax(row):
    return torch.tensor(row, dtype=torch.float64).softmax(0).tolist()


def forget_modules_in(folder):
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(folder)):
            del sys.modules[name]


def asking(**extra_args):
    return GREEDY.replace(extra_args=extra_args)
