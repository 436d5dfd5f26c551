from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgekiln.errors import KilnError
from edgekiln.host.tokens import greedy_text, read_tokens, write_tokens

PATH = Path("tokens.txt")
words = st.text(st.characters(exclude_categories=["Cs"], exclude_characters=" \t\r\n"), min_size=1, max_size=4)


@given(st.lists(words | st.just(" "), unique=True))
def test_tokens_round_trip(tokens):
    write_tokens(PATH, ["<blk>", *tokens])
    assert read_tokens(PATH) == ["<blk>", *tokens]


@pytest.mark.parametrize("content", ["\ufeff<blk> 0\r\n  1\r\n\r\n7 2", "7\t2 \n<blk>\t0\n 1\n"])
def test_a_file_as_people_save_it(content):
    PATH.write_bytes(content.encode())
    assert read_tokens(PATH) == ["<blk>", " ", "7"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("<blk> 0\na 1\nb 1", "line 3: id 1 is also that of 'a'"),
        ("<blk> 0\nb 2", "no token with id 1"),
        ("<blk> 0\na 1\na 2", "'a' under two ids"),
        ("<pad> 0\na 1", "no blank token"),
        ("<blk>\na", "line 1: is not a token and its id"),
        ("", "no blank token"),
    ],
)
def test_a_bad_file_is_refused(content, message):
    PATH.write_text(content)
    with pytest.raises(KilnError, match=f"tokens.txt.*{message}"):
        read_tokens(PATH)


def test_greedy_decoding_merges_repeats_and_joins_pieces():
    tokens = ["▁ca", "f", "<0xC3>", "<0xA9>", "<blank>", "</s>"]
    assert greedy_text([0, 0, 1, 4, 1, 2, 3, 3, 0, 5], tokens) == "caffé ca"
