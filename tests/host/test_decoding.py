import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from edgekiln.config.generation import Ban
from edgekiln.host.generation.decoding import Rules, decode

ids = st.lists(st.integers(0, 3), min_size=1, max_size=2)


@given(st.lists(st.builds(Ban, after=st.lists(ids, max_size=2), forbid=ids), max_size=3), st.integers(0, 99))
def test_each_token_is_the_best_that_no_ban_forbids(bans, seed):
    table = np.random.default_rng(seed).normal(size=(12, 6)) + np.array([1, 1, 1, 1, 0, -1])
    decoded = decode(lambda tokens: table[len(tokens)], 12, Rules([5], bans), before=[0])
    history = [None, 0, *decoded.tokens]
    for step, token in enumerate(decoded.tokens):
        older, last = history[step : step + 2]
        applies = [
            [True, b.after and last in b.after[-1], b.after and older in b.after[0] and last in b.after[-1]]
            for b in bans
        ]
        banned = {
            each
            for ban, by_length in zip(bans, applies, strict=True)
            if by_length[len(ban.after)]
            for each in ban.forbid
        }
        assert token == max(set(range(6)) - banned, key=table[step].__getitem__)
    assert decoded.ended == (5 in decoded.tokens) == (decoded.tokens[-1] == 5)
    assert np.array_equal(decoded.scores, table[: len(decoded.tokens)])
