from tests import manual


def test_the_tokenizers_page_bans_the_tokens_that_it_says():
    assert manual.run("docs/tokenizers.md")["banned"] == [" Paris", "Paris"]
