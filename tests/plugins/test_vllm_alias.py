"""Files written for vLLM's V1 interface, with their source unchanged and no vLLM installed."""

import copy
import importlib
import importlib.util
import json
import sys

import pytest
import torch
from transformers import AutoTokenizer

from logitsmith import LLM, ByteTokenizer, InvalidRequest, Sampler, SamplingParams
from logitsmith.batch import alias_vllm
from logitsmith.batch.vllm_types import V1_MODULE, V2_MODULE
from logitsmith.registry.loading import load
from tests import manual
from tests.engine import tiny
from tests.plugins.aliasing import SPECIMENS, without_vllm
from tests.plugins.parts import GREEDY, asking, loaded, tokens

SAY, SAY_BY_NAME, COUNT_UP = (f"{SPECIMENS}:{name}" for name in ("Say", "SayByName", "CountUp"))


@pytest.fixture(autouse=True)
def no_vllm():
    with without_vllm():
        yield


@pytest.fixture
def alias(no_vllm):
    alias_vllm()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny.save_model(folder)
    return str(folder)


@pytest.fixture
def installed_vllm(no_vllm, folder, monkeypatch):
    """Lays out a package named vllm, from the paths and texts of its files."""

    def lay_out(files):
        for name, text in files.items():
            (folder / "vllm" / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / "vllm" / name).write_text(text)
        del sys.modules["vllm"]
        monkeypatch.syspath_prepend(folder)

    return lay_out


def starting_with(read):
    """A class whose constructor calls `read(vllm_config)`."""
    return type("Reader", (load(COUNT_UP),), {"__init__": lambda self, config, *_: read(config) and None})


def test_it_is_opt_in_and_the_error_says_how():
    with pytest.raises(ValueError, match=r"set LOGITSMITH_ALIAS_V1=1 .* logitsmith.batch.alias_vllm\(\)"):
        load(COUNT_UP)
    assert sys.modules["vllm"] is None


def test_the_hint_survives_a_file_that_raises_its_own_error(folder):
    (folder / "own.py").write_text("try: import vllm\nexcept ImportError: raise RuntimeError('install it')")
    with pytest.raises(ValueError, match="install it; set LOGITSMITH_ALIAS_V1=1"):
        load("own.py:Mine")


@pytest.mark.parametrize(("value", "words"), [("0", "set LOGITSMITH_ALIAS_V1=1"), ("maybe", "must be 1 or 0")])
def test_a_variable_that_does_not_ask_for_it(value, words, monkeypatch):
    monkeypatch.setenv("LOGITSMITH_ALIAS_V1", value)
    with pytest.raises(ValueError, match=words):
        load(COUNT_UP)


def test_the_variable_serves_an_installed_plug_in(install, folder, monkeypatch):
    (folder / "counting.py").write_text(SPECIMENS.read_text())
    install(counting="counting:CountUp")
    monkeypatch.setenv("LOGITSMITH_ALIAS_V1", "1")
    assert tokens(loaded([], a=asking(count_by=3), b=GREEDY), "ab") == [3, 0]


def test_the_variable_serves_the_commands(cli, model, monkeypatch):
    monkeypatch.setenv("LOGITSMITH_ALIAS_V1", "1")
    status, out, err = cli("check", SAY, "--config", '{"say": "tea"}', "--tokenizer", model, "--schedules", "1")
    assert (status, out[:6]) == (0, "Passed") and "changed no logits" not in err
    request = json.dumps({"extra_args": {"say": "tea"}})
    assert cli("generate", model, "-p", "Hi", "--processor", SAY_BY_NAME, "--params", request)[:2] == (0, "tea\n")
    assert "CountUp (batch)" in cli("processors", "--processor", COUNT_UP)[1]


def test_in_the_engine_a_preempted_request_comes_back_with_its_output(alias, model):
    llm = LLM(model, processors=[SAY_BY_NAME, COUNT_UP], kv_cache_tokens=96)
    text, counting = "a kettle of tea " * 2, asking(count_by=2).replace(max_tokens=30)
    counted, said = llm.generate([[5] * 30, [6] * 30], [counting, asking(say=text)])
    assert (counted.choices[0].token_ids, said.choices[0].text) == (list(range(7, 67, 2)), text)
    assert llm._engine.counts().preemptions


def test_a_request_is_refused_by_the_class(alias):
    with pytest.raises(InvalidRequest, match="Say: say must be text"):
        Sampler(tiny.VOCAB, tokenizer=tiny.make_tokenizer(), processors=[SAY]).add("a", asking(say=1))


def test_its_parameters_have_vllms_types_and_may_be_changed(alias):
    seen = []

    class Listener(load(COUNT_UP)):
        def update_state(self, batch_update):
            seen.extend(params for _, params, _, _ in batch_update.added)

    given = SamplingParams(top_p=0, stop_token_ids=[1], logit_bias={2: 5}, extra_args={"list": [1]}, max_tokens=9)
    tokens(loaded([Listener], eos=[3, 0], a=given, b=GREEDY.replace(extra_args={}, ignore_eos=True)), "ab")
    first, second = seen
    assert (first.top_p, first.stop_token_ids, first.logit_bias, first.max_tokens) == (0, [1], {2: 5}, 9)
    assert (first.eos_token_id, first.all_stop_token_ids, first.detokenize) == (3, {0, 1, 3}, True)
    assert (second.eos_token_id, second.extra_args) == (None, None)
    first.temperature, first.logit_bias[2] = 3, 0
    first.extra_args["list"].clear()
    assert (given.logit_bias, given.extra_args) == ({2: 5}, {"list": [1]})


@pytest.mark.parametrize(
    ("function", "token"),
    [
        (lambda output_ids, logits: logits.roll(len(output_ids)), 1),
        (lambda *args: args[-1].roll(len(args[0])), 1),
        (lambda prompt_ids, output_ids, logits=None: logits.roll(len(prompt_ids)), 2),
    ],
)
def test_the_adapter_counts_a_callables_parameters_as_vllm_does(alias, function, token):
    members = {"is_argmax_invariant": lambda self: False, "new_req_logits_processor": lambda self, params: function}
    sampler = loaded([type("Rolls", (sys.modules[V1_MODULE].AdapterLogitsProcessor,), members)])
    sampler.add("a", GREEDY, prompt_ids=[0, 0], output_ids=[0])
    assert tokens(sampler, "a") == [token]


def test_the_config_has_the_model_and_its_tokenizer(alias, model):
    configs, tokenizer = [], AutoTokenizer.from_pretrained(model)
    Sampler(tiny.VOCAB, eos_token_ids=7, tokenizer=tokenizer, processors=[starting_with(configs.append)])
    (config,), loaders = configs, importlib.import_module("vllm.transformers_utils.tokenizer")
    described = config.model_config
    assert isinstance(config, importlib.import_module("vllm.config").VllmConfig)
    assert described.model == described.tokenizer == copy.deepcopy(config).model_config.served_model_name == model
    assert (described.hf_config.model_type, described.max_model_len) == ("llama", tiny.CONTEXT)
    assert described.try_get_generation_config() == {"eos_token_id": [7]}
    assert loaders.get_tokenizer(described.tokenizer, tokenizer_mode="auto") is tokenizer
    assert loaders.get_tokenizer(model).get_vocab() == tokenizer.get_vocab()
    assert getattr(config, "reasoning_config", None) is None


@pytest.mark.parametrize(
    ("processor", "tokenizer", "words"),
    [
        (SAY, None, "model_config.tokenizer needs a tokenizer, and the sampler was given none"),
        (SAY, ByteTokenizer([b"a"]), "needs a transformers tokenizer, and the sampler was given a ByteTokenizer"),
        (SAY_BY_NAME, tiny.make_tokenizer(), "the sampler's tokenizer has no name_or_path"),
        (lambda config: config.model_config.max_model_len, tiny.make_tokenizer(), "needs a tokenizer with a name_or"),
        (lambda config: config.reasoning_config, None, "vllm_config.reasoning_config exists only inside vLLM"),
        (lambda config: config.model_config.dtype, None, "vllm_config.model_config.dtype exists only inside vLLM"),
        (lambda config: importlib.import_module("vllm.forward_context"), None, "this one needs vLLM installed"),
        (lambda config: sys.modules["vllm"].LLM("a/model"), None, "has no engine: use logitsmith.LLM"),
    ],
)
def test_one_that_cannot_work_is_refused_at_the_start(alias, processor, tokenizer, words):
    with pytest.raises(ValueError, match=f"cannot start the processor .*{words}"):
        Sampler(
            tiny.VOCAB, tokenizer=tokenizer, processors=[starting_with(processor) if callable(processor) else processor]
        )


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (f"from {V2_MODULE} import LogitsProcessor", "written for vLLM's V2 interface"),
        ("class Mine:\n def apply_staged_writes(self): ...", "written for vLLM's V2 interface"),
        ("from vllm.model_executor.models import llama", "this one needs vLLM installed"),
        ("from vllm import TokensPrompt", "this one needs vLLM installed"),
    ],
)
def test_a_file_that_needs_more_of_vllm_is_refused(alias, folder, source, words):
    (folder / "more.py").write_text(source)
    with pytest.raises(ValueError, match=words):
        load("more.py:Mine")


def test_the_logger_says_a_thing_once(alias, caplog):
    logger = importlib.import_module("vllm.logger").init_logger("specimens")
    for word in ("tea", "tea", "milk"):
        logger.warning_once("saying %s", word)
    logger.error("and %d more", 2)
    assert caplog.messages == ["saying tea", "saying milk", "and 2 more"]


def test_those_who_look_for_vllm_do_not_crash(alias):
    module = sys.modules["vllm"]
    alias_vllm()
    assert sys.modules["vllm"] is module
    assert importlib.util.find_spec("vllm") and importlib.util.find_spec(V1_MODULE)
    assert importlib.util.find_spec("vllm.engine") is None
    for name in ("Processors", "Worker"):
        with pytest.raises(ImportError, match="vllm"):
            getattr(importlib.import_module("logitsmith.hosts.vllm"), name)


def test_a_real_vllm_is_left_as_it_is(installed_vllm):
    installed_vllm({"__init__.py": "", "v1/sample/logits_processor/__init__.py": "class LogitsProcessor: ..."})
    alias_vllm()
    assert importlib.import_module(V1_MODULE).LogitsProcessor.__module__ == V1_MODULE
    assert importlib.util.find_spec("vllm.config") is importlib.util.find_spec(f"{V1_MODULE}.builtin") is None


def test_a_newer_vllm_gets_back_only_what_it_dropped(installed_vllm):
    files = {"__init__.py": "SamplingParams = 'own'", "logits_process.py": "LogitsProcessor = 'own'"}
    installed_vllm(files | {"v1/sample/ops.py": "", "tokenizers.py": "get_tokenizer = 'own'"})
    alias_vllm()
    assert importlib.import_module(f"{V1_MODULE}.builtin").process_dict_updates
    assert importlib.import_module("vllm.v1.sample.ops") and sys.modules["vllm"].SamplingParams == "own"
    assert importlib.import_module("vllm.logits_process").LogitsProcessor == "own"
    assert importlib.import_module("vllm.transformers_utils.tokenizer").get_tokenizer == "own"


def test_a_vllm_that_cannot_be_imported_is_not_replaced(installed_vllm):
    installed_vllm({"__init__.py": "raise OSError('no libcuda')"})
    with pytest.raises(OSError, match="no libcuda"):
        alias_vllm()


@pytest.mark.skipif(importlib.util.find_spec("vllm") is not None, reason="vLLM is installed")
def test_a_mere_folder_named_vllm_is_no_vllm(installed_vllm):
    installed_vllm({"README.md": ""})
    importlib.import_module("vllm")
    alias_vllm()
    assert tokens(loaded([COUNT_UP], a=asking(count_by=3)), "a") == [3]


def test_the_pages_code_runs():
    sampler = manual.run("docs/vllm-classes.md")["sampler"]
    assert sampler.step(torch.zeros(1, 4), ["a"]).token_ids.tolist() == [2]
