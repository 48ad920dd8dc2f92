import pydantic
import pytest

from logitsmith import DenseProcessor, InvalidRequest, Processor, Sampler
from logitsmith.registry.loading import load
from tests.plugins.parts import GREEDY, dense, loaded, sparse, tokens, using
from tests.testing.specimens import Cycle

pytestmark = pytest.mark.usefixtures("folder")

PICK = GREEDY.replace(processors={"pick": {"token": 2}})


class Required(pydantic.BaseModel):
    value: int


@pytest.mark.parametrize("given", ["mine:Pick", "mine.py:Pick", "{folder}/mine.py:Pick"])
def test_a_string_names_a_module_or_a_file(given, folder):
    assert tokens(loaded([given.format(folder=folder)], a=PICK, b=GREEDY), "ab") == [2, 0]


def test_an_installed_plug_in_is_offered_without_being_named(install):
    install(picker="mine:Pick", cycle="tests.testing.specimens:Cycle")
    for named in ([], ["picker"], ["mine:Pick", Cycle]):
        assert tokens(loaded(named, a=PICK, b=GREEDY.replace(extra_args={"target": 3})), "ab") == [2, 3]


def test_an_installed_plug_in_is_off_until_it_has_its_settings(install):
    install(keyed="mine:Keyed")
    with pytest.raises(InvalidRequest, match="whose settings the operator has not given"):
        loaded([], a=using("keyed"))
    assert tokens(loaded(["keyed?key=k&token=3"], a=using("keyed"), b=GREEDY), "ab") == [3, 0]


@pytest.mark.parametrize(
    ("entry_points", "words"),
    [
        ({"gone": "absent:Pick"}, r"entry point 'gone' \(absent:Pick\) of the package 'acme': ModuleNotFoundError"),
        ({"odd": "mine:function"}, "entry point 'odd'.* is not a subclass of Processor"),
        ({"one": "mine:Pick", "two": "mine:Rival"}, "two processors are named 'pick': mine:Pick and mine:Rival"),
    ],
)
def test_a_broken_plug_in_is_a_start_up_error(install, entry_points, words):
    install(**entry_points)
    with pytest.raises(ValueError, match=words):
        Sampler(4)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (["absent:Pick"], "cannot load the processor 'absent:Pick': ModuleNotFoundError"),
        (["absent.py:Pick"], "FileNotFoundError"),
        (["mine:Absent"], "has no attribute 'Absent'"),
        (["mine.Pick"], "expected module:Class"),
        (["broken:Pick"], "ZeroDivisionError"),
        (["broken.py:Pick"], "ZeroDivisionError"),
        (["quits:Pick"], "SystemExit"),
        (["mine:function"], "from_callable wraps"),
        (["mine:Pick", "mine:Rival"], "two processors are named 'pick': mine:Pick and mine:Rival"),
        (["mine:Keyed"], r"needs the operator's settings \['key'\]"),
        (["mine:Keyed?key"], "name=value pairs"),
        (["mine:Keyed?key=k&cls=1"], "cls: unknown field"),
        (["mine:Keyed?key=env:LOGITSMITH_UNSET"], "LOGITSMITH_UNSET is not set"),
        (["mine:Keyed?key=file:absent"], "cannot read the setting 'key'"),
        (["mine:Pick?always"], r"needs defaults for \['token'\]"),
        (["tests.testing.specimens:Cycle?always"], "takes no settings"),
        ([Cycle, Cycle], "registered twice"),
        ([Processor()], "give the class, not an instance"),
        ([type("Foreign", (), {"update_state": None})], "import its base class from logitsmith.batch"),
        ([type("Nameless", (Processor,), {})], "needs a `name`"),
        ([sparse("golden_token_injector", print)], "two processors are named"),
        ([sparse("logitsmith", print)], "reserved"),
        ([sparse("plain", print, Config=dict)], "subclass of pydantic.BaseModel"),
        ([sparse("plain", print, prepare=lambda self, config, vocabulary: None)], "`prepare` to be a classmethod"),
        ([type("Bare", (DenseProcessor,), {"name": "bare"})], "needs a classmethod `apply`"),
        ([dense("dense", print, Config=Required).configure(always=True)], "needs defaults"),
    ],
)
def test_a_start_up_error_says_what_is_wrong(given, words, folder):
    (folder / "broken.py").write_text("1 / 0")
    (folder / "quits.py").write_text("raise SystemExit(0)")
    with pytest.raises(ValueError, match=words):
        Sampler(4, processors=given)


def test_an_operators_settings_apply_to_all_and_are_out_of_a_requests_reach():
    sampler = loaded(["mine:Keyed?always&key=k&token=3"], a=GREEDY)
    assert tokens(sampler, "a") == [3]
    for config in ({"token": 0}, {"always": False}):
        with pytest.raises(InvalidRequest):
            sampler.add("b", GREEDY.replace(processors={"keyed": config}))
    assert load("mine:Keyed").settings is None


@pytest.mark.parametrize("query", ["key=hunter2&token=hunter2", "key=k&typo=hunter2", "hunter2", 'key="hunter2'])
def test_no_error_quotes_a_setting(query):
    with pytest.raises(ValueError) as caught:
        load(f"mine:Keyed?{query}")
    assert "hunter2" not in str(caught.value) and caught.value.__cause__ is None


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("ending", ["", "\n", "\r\n"])
def test_a_key_is_the_same_from_the_environment_and_from_any_file(encoding, ending, folder, monkeypatch):
    monkeypatch.setenv("KEY", "clé&1")
    (folder / "key").write_bytes(f"clé&1{ending}".encode(encoding))
    assert load("mine:Keyed?key=file:key").settings.key == load("mine:Keyed?key=env:KEY").settings.key == "clé&1"


@pytest.mark.parametrize("data", ["clé".encode("latin-1"), "clé".encode("utf-16")[:-1]])
def test_a_key_file_that_cannot_be_decoded_is_refused(data, folder):
    (folder / "key").write_bytes(data)
    with pytest.raises(ValueError, match=r"cannot read the setting 'key'.*(not valid UTF-8|damaged)"):
        load("mine:Keyed?key=file:key")
