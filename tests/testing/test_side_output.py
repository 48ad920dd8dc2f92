import pytest

from logitsmith.testing import ConformanceError, check_processor
from tests import manual
from tests.testing import observers

NAMED = {"name": "{request}"}


@pytest.mark.parametrize("processor", [observers.Logger, observers.LogsWhenItLeaves, observers.LogsItsTokens])
def test_a_sound_observer_passes(processor):
    report = check_processor(processor, NAMED, side_output=observers.read_log, schedules=1)
    assert report.changed == 0 < report.recorded


def test_a_name_that_stays_with_a_row_is_caught_only_through_the_side_output():
    assert check_processor(observers.KeepsTheOldName, NAMED, schedules=1).changed == 0
    with pytest.raises(ConformanceError, match=r"(?s)not asking.*side output is wrong: it has the length.*old state"):
        check_processor(observers.KeepsTheOldName, NAMED, side_output=observers.read_log)


@pytest.mark.parametrize(
    ("config", "reader", "words"),
    [
        ({"name": "mine"}, observers.read_log, 'put "{request}" in the config'),
        (NAMED, lambda name: [], "empty for every request"),
        (NAMED, lambda name: 1 / 0, "cannot read the side output: ZeroDivisionError"),
        (NAMED, "absent:read", "cannot load 'absent:read'"),
        (NAMED, "tests.testing.observers:LOGS", "must be a function"),
    ],
)
def test_a_side_output_that_cannot_be_read_is_not_a_pass(config, reader, words):
    with pytest.raises(ValueError, match=words):
        check_processor(observers.LogsItsTokens, config, side_output=reader, schedules=1)


def test_the_manuals_code_runs():
    manual.run("docs/conformance.md")
