"""Real tokenizers of every kind, each with the bytes of its ids as its own files state them."""

import base64
import functools
import json
import shutil
import tempfile
from pathlib import Path

import mistral_common
import sentencepiece
import tiktoken
import transformers
from sentencepiece import sentencepiece_model_pb2
from transformers.tokenization_utils_sentencepiece import SentencePieceBackend

from tests.engine.tiny import save_model

DATA = Path(mistral_common.__file__).with_name("data")
SENTENCEPIECE = DATA / "tokenizer.model.v1"  # 32,000 pieces, with byte fallback
SMALL = 4000  # ids kept of Tekken's, so that it loads at once
TAGS = {"<|end|>": SMALL + 2, "<think>": SMALL + 5}  # past a gap, as in OpenAI's encodings
LLAMA_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)
_FOLDER = tempfile.TemporaryDirectory()


@functools.cache
def tekken_file():
    """The first tokens of Mistral's own file, which include every byte and many parts of characters."""
    model = json.loads((DATA / "tekken_240718.json").read_bytes())
    model["vocab"] = model["vocab"][:SMALL]
    model["config"]["default_vocab_size"] = SMALL + model["config"]["default_num_special_tokens"]
    path = Path(_FOLDER.name, "tekken.json")
    path.write_text(json.dumps(model))
    return path


def tekken_bytes(path):
    """By id, for the tokens that are not special."""
    model = json.loads(path.read_bytes())
    first, size = model["config"]["default_num_special_tokens"], model["config"]["default_vocab_size"]
    return {first + each["rank"]: base64.b64decode(each["token_bytes"]) for each in model["vocab"][: size - first]}


@functools.cache
def sentencepiece_bytes(path=SENTENCEPIECE):
    pieces = sentencepiece_model_pb2.ModelProto.FromString(path.read_bytes()).pieces
    return {
        token: bytes([int(each.piece[1:-1], 16)]) if each.type == each.BYTE else each.piece.replace("▁", " ").encode()
        for token, each in enumerate(pieces)
    }


@functools.cache
def ranks():
    return {data: rank for rank, data in enumerate(tekken_bytes(tekken_file()).values())}


def encoding():
    return tiktoken.Encoding("test", pat_str=r" ?\p{L}+|\s+|\S", mergeable_ranks=ranks(), special_tokens=TAGS)


def encoding_bytes(shift=0):
    return {token + shift: data for data, token in (ranks() | {tag.encode(): at for tag, at in TAGS.items()}).items()}


class BytePieces(transformers.PreTrainedTokenizer):
    """A wrapper in the style of Qwen's first, whose pieces are bytes. `shift` renumbers the encoding's ids."""

    def __init__(self, shift=0):
        self.model, self.shift = encoding(), shift
        self.by_id = {token: self.piece(data) for token, data in encoding_bytes(shift).items()}
        self.by_id |= {token + shift: tag for tag, token in TAGS.items()}
        self.by_piece = {piece: token for token, piece in self.by_id.items()}
        super().__init__(eos_token="<|end|>")

    @staticmethod
    def piece(data):
        return data

    @property
    def vocab_size(self):
        return max(self.by_id) + 1

    def get_vocab(self):
        return dict(self.by_piece)

    def encode(self, text, **_):
        return [token + self.shift for token in self.model.encode(text, allowed_special="all")]

    def _convert_token_to_id(self, token):
        return self.by_piece.get(token)

    def _convert_id_to_token(self, index):
        return self.by_id[index]

    def _decode(self, token_ids, **_):
        return self.model.decode([token - self.shift for token in token_ids if token >= self.shift])


class LossyPieces(BytePieces):
    """Its pieces are decoded text, so all the parts of characters share a few."""

    @staticmethod
    def piece(data):
        return data.decode(errors="replace")


@functools.cache
def fast_sentencepiece():
    shutil.copy(SENTENCEPIECE, Path(folder := tempfile.mkdtemp(dir=_FOLDER.name), "tokenizer.model"))
    return transformers.LlamaTokenizer.from_pretrained(folder, add_bos_token=True, chat_template=LLAMA_TEMPLATE)


def _mistral(path):
    return transformers.MistralCommonBackend(path)


_V3 = DATA / "mistral_instruct_tokenizer_240323.model.v3"
_SPECIAL = {"unk_token": "<unk>", "eos_token": "</s>"}
# For each kind: how to make it, the bytes of its ids, and whether its texts start with a space.
KINDS = {
    "tekken in transformers": (lambda: _mistral(tekken_file()), lambda: tekken_bytes(tekken_file()), False),
    "tekken": (lambda: _mistral(tekken_file()).tokenizer, lambda: tekken_bytes(tekken_file()), False),
    "mistral's sentencepiece": (lambda: _mistral(_V3), lambda: sentencepiece_bytes(_V3), True),
    "sentencepiece": (lambda: sentencepiece.SentencePieceProcessor(str(SENTENCEPIECE)), sentencepiece_bytes, True),
    "slow sentencepiece": (
        lambda: SentencePieceBackend(vocab_file=str(SENTENCEPIECE), **_SPECIAL),
        sentencepiece_bytes,
        True,
    ),
    "fast sentencepiece": (fast_sentencepiece, sentencepiece_bytes, True),
    "tiktoken": (encoding, encoding_bytes, False),
    "tiktoken with byte pieces": (BytePieces, encoding_bytes, False),
    "tiktoken with lossy pieces": (LossyPieces, encoding_bytes, False),
    "tiktoken renumbered": (lambda: BytePieces(shift=3), lambda: encoding_bytes(shift=3), False),
    "byt5": (transformers.ByT5Tokenizer, lambda: {3 + byte: bytes([byte]) for byte in range(256)}, False),
}


@functools.cache
def tokenizer_of(kind):
    return KINDS[kind][0]()


def unreadable():
    """Neither its pieces nor its encoding's ids say which part of a character a token is."""
    return LossyPieces(shift=3)


def save_model_with(kind, folder, **settings):
    """A tiny Mistral model, whose folder holds only `tekken.json` or only a SentencePiece tokenizer."""
    save_model(folder, "mistral", vocab_size=SMALL + 1000 if kind == "tekken" else 32_000, eos_token_id=2, **settings)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json"):
        (folder / name).unlink()
    if kind == "tekken":
        shutil.copy(tekken_file(), folder)
    else:
        fast_sentencepiece().save_pretrained(folder)
    return folder
