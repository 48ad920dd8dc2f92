from tests import manual


def test_the_manuals_page_runs(capsys):
    names = manual.run("docs/mlx.md")
    answer, avoided = capsys.readouterr().out.splitlines()
    assert answer.startswith("The capital of France is Paris ")
    assert "Paris" not in avoided and len(names["choice"].details) == 6
    assert len(names["story"].choices[0].text.split()) >= 3
