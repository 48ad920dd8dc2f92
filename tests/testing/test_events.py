"""Each kind of event is the only way to show one planted fault."""

import re

import pytest

from logitsmith.testing import ConformanceError, check_processor
from tests.testing import observers, specimens


@pytest.mark.parametrize(
    ("processor", "signs"),
    [
        (specimens.RemembersAWrongDraft, ["with the drafts", "`rollback(count)` must undo"]),
        (specimens.PreparesAtRandom, ["another sampler takes over", "`prepare` must give the same"]),
        (specimens.KeysItsStateBySeed, ["is forked from", "`edit` changed `self.prepared`"]),
        (specimens.CachesItsRandomNumbers, ["with a new seed", "`edit` changed `self.numbers`"]),
        (observers.TotalsInItself, ["with the records", "`observe_token` changed `self.total`"]),
        (observers.StopsByItsCalls, ["with the stop 'enough', against no stop", "`observe_token` changed"]),
        (observers.SetsByItsCalls, ["the probability of token", "`edit` changed `self.calls`"]),
        (observers.CopiesItsRecords, ["from a pickled snapshot|another sampler|is forked", "`observe_token` changed"]),
    ],
)
def test_the_report_names_the_event_and_the_remedy(processor, signs):
    with pytest.raises(ConformanceError) as caught:
        check_processor(processor)
    report = str(caught.value)
    assert all(any(words in report for words in sign.split("|")) for sign in signs), report
    assert len(re.findall(r"^  \d+\. ", report, re.MULTILINE)) <= 6 and len(report.splitlines()) <= 12


def test_a_record_keeper_passes_and_is_credited_with_its_records_alone():
    report = check_processor(observers.Surprise, schedules=2)
    assert report.changed == 0 < report.recorded < report.rows


def test_settings_and_stops_pass_and_count_as_changes():
    assert check_processor(observers.Cools, schedules=2).changed
