"""Random models small enough to build in a test, with a real byte-level tokenizer."""

import contextlib
from unittest import mock

import pydantic
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from logitsmith import Processor

MERGES = [("h", "i"), ("Ġ", "E"), ("N", "D")]  # the tokens `hi`, ` E` and `ND`
TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'nobody' %}{{ raise_exception('unknown role') }}{% endif %}"
    "<turn>{{ m.role }}:{{ m.content }}<end>{% endfor %}{% if add_generation_prompt %}<turn>{{ speaker }}{% endif %}"
)
EOS, END, TURN = 259, 260, 261
VOCAB, CONTEXT = 262, 256


class Script(Processor):
    """Makes a random model say what a test needs."""

    name = "script"

    class Config(pydantic.BaseModel):
        tokens: list[int]

    def edit(self, history, edits):
        edits.force(self.config.tokens[len(history.output_ids)])  # raises past the end of the script


def make_tokenizer():
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet()) + ["".join(pair) for pair in MERGES]
    backend = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, MERGES))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<eos>", "<end>", "<turn>"])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>", chat_template=TEMPLATE)


def save_model(folder, model_type="llama", **settings):
    """Write a model and its tokenizer to `folder`, and return the model as transformers runs it."""
    sizes = {"vocab_size": VOCAB, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"max_position_embeddings": CONTEXT, "intermediate_size": 48, "initializer_range": 0.3}
    if model_type not in ("gpt2", "gpt_neox"):
        sizes |= {"num_key_value_heads": 2, "head_dim": 8}
    ids = {"eos_token_id": EOS, "bos_token_id": None, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(model_type, **(sizes | ids | settings))
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    model.generation_config.eos_token_id = [END]
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return model


def random_prompts(*lengths):
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(256, (length,), generator=generator).tolist() for length in lengths]


def drain(engine):
    deltas = []
    while engine.busy:
        deltas += engine.step()
    return deltas


@contextlib.contextmanager
def counting_passes(llm):
    """Gives a list of how many tokens each pass of the model takes."""
    model, sizes = llm._engine.model, []
    logits = model.logits
    with mock.patch.object(
        model, "logits", lambda batch, rows: sizes.append(len(batch.token_ids)) or logits(batch, rows)
    ):
        yield sizes
