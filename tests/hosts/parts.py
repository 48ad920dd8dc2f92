"""A tiny random model, and processors whose effect on it is easy to see. The vLLM tests use them too."""

import pydantic
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from logitsmith import DenseProcessor, Processor

EOS, VOCAB = 256, 257
END = 255  # "<end>", in `tokenizer_with_end` only


def tiny_model(seed=0):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    tokens = {"vocab_size": VOCAB, "bos_token_id": EOS, "eos_token_id": EOS, "pad_token_id": EOS}
    return LlamaForCausalLM(LlamaConfig(**sizes, **tokens, initializer_range=0.15)).eval()


def byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>", pad_token="<eos>", padding_side="left")


def tokenizer_with_end():
    """As `byte_tokenizer`, but a special token that is not EOS has the last byte's id, so the model still fits."""
    alphabet = [*sorted(pre_tokenizers.ByteLevel.alphabet())[:END], "<end>"]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(["<end>"])
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>", pad_token="<eos>", padding_side="left")


def residue(prompt, output):
    return (len(prompt) + sum(prompt) + sum(output) + len(output)) % 5


def obeys_checksum(prompt, output):
    return len(output) > 0 and all(token % 5 == residue(prompt, output[:at]) for at, token in enumerate(output))


class Checksum(Processor):
    """Allows a fifth of the tokens, by a running sum: a token that is lost, repeated or someone else's will show."""

    name = "checksum"

    def __init__(self):
        self.accepted = []

    def accept(self, token_id):
        assert token_id >= 0
        self.accepted.append(token_id)

    def edit(self, history, edits):
        assert history.output_ids == self.accepted
        edits.allow(range(residue(self.prompt_ids, self.accepted), EOS, 5))


class FailAt(Processor):
    name = "fail_at"

    class Config(pydantic.BaseModel):
        position: int

    def __init__(self):
        if self.config.position < 0:
            raise ValueError("cannot fail before it starts")

    def edit(self, history, edits):
        if len(history.output_ids) == self.config.position:
            raise RuntimeError("as asked")
        edits.ban(self.vocabulary.eos_token_ids)


class TopTwo(DenseProcessor):
    """Runs after the temperature, and keeps the two likeliest tokens."""

    name = "top_two"
    argmax_invariant = True

    @classmethod
    def apply(cls, logits, rows):
        return logits.masked_fill(logits < logits.topk(2).values[:, 1:], -torch.inf)


class LuckyNumber(Processor):
    """Writes the two bytes of `history.random(0)` in turn, after `zeros` tokens that show nothing of it."""

    name = "lucky_number"

    class Config(pydantic.BaseModel):
        zeros: int = 0

    def edit(self, history, edits):
        position, digits = len(history.output_ids), divmod(int(history.random(0) * EOS**2), EOS)
        edits.force(0 if position < self.config.zeros else digits[position % 2])


class Doubt(Processor):
    """Sums the raw entropies. The sum decides which tokens are allowed, so a lost record will show."""

    name = "doubt"

    class Config(pydantic.BaseModel):
        stop_after: int | None = None

    def edit(self, history, edits):
        edits.allow(range(int(history.last_record or 0) % 5, EOS, 5))

    def observe_token(self, history, token):
        token.keep((history.last_record or 0) + token.entropy)
        if len(history.output_ids) + 1 == self.config.stop_after:
            token.stop("enough doubt")


class RawRunnerUp(DenseProcessor):
    """Leaves only the model's second choice, if the truncation has."""

    name = "raw_runner_up"
    after_truncation = True

    @classmethod
    def apply(cls, logits, rows):
        for values, row in zip(logits, rows, strict=True):
            values[row.raw_logits.topk(2).indices[1]] += 1000


_CLASSES = (Checksum, FailAt, TopTwo, LuckyNumber, Doubt, RawRunnerUp)
PROCESSORS = [f"{__name__}:{each.__name__}" for each in _CLASSES]
