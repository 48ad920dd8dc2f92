from tests import manual


def test_the_transformers_page_runs(capsys):
    manual.run("docs/transformers.md")
    decoded, _, beams, chosen = capsys.readouterr().out.splitlines()
    assert "France is Paris." in decoded
    assert "Paris" not in beams
    assert "France is Paris'" in chosen
