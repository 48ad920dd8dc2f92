import re

from tests import manual


def test_the_transformers_page_runs(capsys):
    manual.run("docs/transformers.md")
    decoded, _, beams, chosen = capsys.readouterr().out.splitlines()
    assert "France is Paris." in decoded
    assert "Paris" not in beams
    assert "France is Paris'" in chosen


def test_the_page_on_adding_a_host_runs_and_its_adapter_is_short_and_public():
    names, (adapter, _) = manual.run("docs/adding-a-host.md"), manual.blocks("docs/adding-a-host.md")
    assert re.fullmatch("a[bc]{3}!", names["adapter"].sampler.vocabulary.decode(names["output"]))
    assert len(names["adapter"].sampler) == 0
    assert len(adapter.splitlines()) < 60 and not re.search(r"logitsmith\.|(?<!self)\._", adapter)
