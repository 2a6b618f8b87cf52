import pytest

from greenroom.kernel.journal import indexed_words, wanted_words


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Don't snake_case A-17", "don t snake case a 17"),
        ("“Crème”—brûlée\u00a0Straße", "creme brulee strasse"),
        ("Acme™ \uff21\uff22\uff23 ﬁne", "acme abc fine"),
        ("Tiếng Việt đẹp, Søren", "tieng viet dep soren"),
        ("हिन्दी किताब।", "हिन्दी किताब"),
        ("مَرْحَبًا", "مرحبا"),
        ("买iPhone手机壳", "买 iphone 手机 机壳"),
        ("คืนเงิน", "คืน ืนเ นเง เงิ งิน"),
        ("😀 \u0301 ❤\ufe0f \ud800 \0 。", ""),
    ],
)
def test_a_query_asks_for_these_words_and_its_own_text_has_them(text, words):
    assert wanted_words(text) == set(words.encode().split())
    assert wanted_words(text) <= indexed_words(text)


def test_a_long_word_is_short_in_the_index_and_still_distinct():
    (one,), (other,) = indexed_words("é" * 999), indexed_words("é" * 998)
    assert one != other
    assert len(one) <= 64
    assert wanted_words("E" * 999) == {one}


def test_a_long_text_has_the_same_words_as_its_parts():
    spaced, unspaced = "alpha beta " * 30_000, "東京" * 100_000
    assert indexed_words(f"{spaced} omega") == indexed_words("alpha beta omega")
    assert indexed_words(f"{unspaced}都市") == indexed_words("東京東京都市")
