import re

import pytest

from logitsmith import InvalidRequest, SamplingParams
from logitsmith.testing import ConformanceError, check_processor
from tests.testing import specimens

TARGETS = [{"target": 3}, {"target": 20}]


@pytest.mark.parametrize(
    ("processor", "config"),
    [(specimens.Cycle, TARGETS), (specimens.NoRepeats, {"penalty": 2}), (specimens.Sharpen, {})],
)
def test_sound_processors_pass(processor, config):
    report = check_processor(processor, config, schedules=4)
    assert 50 < report.changed < report.rows


@pytest.mark.parametrize(
    ("name", "sign", "most_lines"),
    [
        ("KeepsReplacedState", "did not ask for the processor, yet", 5),
        ("SwapsOnlyTrackedRows", "swapped", 6),
        ("MovesAsSwaps", "moved one way", 6),
        ("IgnoresRemovals", "removed", 6),
        ("CopiesTheOutput", "differs from its solo run", 6),
        ("BatchCountsCalls", "differs from its solo run", 5),
        ("TouchesOtherRows", "did not ask for the processor, yet|differs from its solo run", 3),
        ("BatchFalselyInvariant", "claims to be argmax-invariant", 4),
        ("CountsCalls", "is discarded", 3),
        ("NotesItsCalls", "with the notes", 5),
        ("SharesState", "state is shared between sequences", None),
        ("SharesPrepared", "state is shared between sequences", None),
        ("RollsBackOneToken", "is rewound by|with the drafts", 5),
        ("RemembersItsHistory", "no attribute 'history'", 4),
        ("OwnRandomness", "randomness of its own", 2),
        ("MixesRows", "differs from its solo run|argmax-invariant", 3),
        ("FalselyInvariant", "claims to be argmax-invariant", None),
    ],
)
def test_a_planted_fault_is_caught_and_shrunk(name, sign, most_lines):
    processor = getattr(specimens, name)
    with pytest.raises(ConformanceError, match=sign) as caught:
        check_processor(processor, {"target": 3} if issubclass(processor, specimens.Cycle) else {})
    lines = re.findall(r"^  \d+\. ", str(caught.value), re.MULTILINE)
    assert 2 <= len(lines) <= (most_lines or 100)


@pytest.mark.parametrize(
    "params",
    [
        SamplingParams(bad_words_ids=[[3, 4], [4, 3, 5]], min_tokens=3),
        SamplingParams(repetition_penalty=1.5, frequency_penalty=0.5, penalty_last_n=4, temperature=0),
    ],
)
def test_parameters_alone_can_be_checked(params):
    assert check_processor(params=params, favour=[3, 4, [4, 3]], eos_token_ids=[4], schedules=2).changed


def test_a_check_that_never_wakes_the_processor_says_so():
    assert check_processor(specimens.Cycle, {"other": 1}, schedules=1).changed == 0


def test_a_refused_config_is_not_a_finding():
    with pytest.raises(InvalidRequest, match=r"no_repeats\.penalty"):
        check_processor(specimens.NoRepeats, {"penalty": "much"})
