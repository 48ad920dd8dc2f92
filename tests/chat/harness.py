"""Runs a chat's turn through the real sampler with no model: its tokens are scripted, or drawn at random."""

import json
from types import SimpleNamespace

import torch
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from logitsmith import Sampler, SamplingParams
from logitsmith.chat import Turn
from logitsmith.chat.tags import tags_of
from logitsmith.engine.generation import Generation
from logitsmith.engine.results import Request, add_delta, empty_result
from logitsmith.text.prompts import PromptEncoder

QUESTION = [{"role": "user", "content": "Hello"}]


def tool(name, required=(), **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def calls_of(choice):
    return [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in choice.tool_calls]


def byte_tokenizer(template, special=(), added=(), eos="<EOS>", **options):
    """A token for each byte and each tag."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    inner = Tokenizer(models.BPE({character: token for token, character in enumerate(alphabet)}, []))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    inner.add_special_tokens(list(special))
    inner.add_tokens([AddedToken(tag, normalized=False) for tag in added])
    return PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<BOS>", eos_token=eos, chat_template=template, **options
    )


class Chat:
    def __init__(self, tokenizer, eos=()):
        self.tokenizer = tokenizer
        ids = [tokenizer.eos_token_id, *map(tokenizer.convert_tokens_to_ids, eos)]
        self.sampler = Sampler(len(tokenizer), eos_token_ids=ids, tokenizer=tokenizer)
        self.vocabulary = self.sampler.vocabulary

    def request(self, messages=QUESTION, params=None, **keys):
        turn = Turn.of({"messages": messages, **keys}, SamplingParams(**params or {}), self.vocabulary)
        prompt_ids, _ = PromptEncoder(self.vocabulary, 100_000).encode(turn.prompt)
        params, reply_format = turn.reply_to(prompt_ids)
        return Request(0, prompt_ids, [], params, params.max_tokens or 10_000, None, reply_format=reply_format)

    def prompt(self, messages=QUESTION, **keys):
        return self.vocabulary.decode(self.request(messages, **keys).prompt_ids)

    def script(self, reply, *, spelled=False, **keys):
        """The choice of a model that wants to write `reply` and end. `refused` is the first token that it could not."""
        wanted = self.tokenizer.encode(reply, add_special_tokens=False)
        if spelled:
            wanted = [token for character in reply for token in self.vocabulary.encode(character)]
        wanted.append(self.tokenizer.eos_token_id)

        def logits(position):
            row = torch.zeros(1, self.vocabulary.size)
            row[0, wanted[position]] = 100
            return row

        return self._run(self.request(**keys), logits, wanted)

    def random(self, seed, liked="", **keys):
        """The choice of a model that draws anything, and prefers the tags and the characters in `liked`."""
        row = torch.zeros(1, self.vocabulary.size)
        row[0, [*self.vocabulary.encode(liked), *tags_of(self.vocabulary).ids.values()]] = 3
        keys["params"] = {"seed": seed, "max_tokens": 400} | keys.get("params", {})
        return self._run(self.request(**keys), lambda position: row.clone(), None)

    def _run(self, request, logits, wanted):
        generation, result, deltas = Generation(request, 0, self.vocabulary, None), empty_result(request), []
        generation.start(self.sampler)
        try:
            while not (deltas and deltas[-1].finish_reason):
                verified = self.sampler.verify(logits(len(deltas)), [generation.key], {})
                if wanted and [each.token_id for each in verified.details[0]] != [wanted[len(deltas)]]:
                    return SimpleNamespace(refused=self.vocabulary.decode(wanted[len(deltas) :]))
                stop, error = verified.stopped.get(generation.key), verified.errors.get(generation.key)
                deltas += generation.extend(verified.details[0], stop, error)
        finally:
            self.sampler.remove(generation.key)
        for delta in deltas:
            add_delta(result, delta)
        choice = result.choices[0]
        return SimpleNamespace(
            refused=None, deltas=deltas, **{name: getattr(choice, name) for name in choice.__slots__}
        )
