"""The host's choice of a token, against transformers' `generate`."""

import generators
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from edgekiln.host.generation.decoding import decode
from edgekiln.host.generation.settings import ScoreRules
from edgekiln.host.generation.token_rules import Rules

MODEL = generators.causal_model()
token = st.integers(2, 9)
run = st.lists(token, min_size=1, max_size=3)
RULES = {
    "repetition_penalty": st.sampled_from([0.7, 1.5]),
    "no_repeat_ngram_size": st.integers(1, 3),
    "bad_words_ids": st.lists(run.filter(lambda ids: ids != [2]), min_size=1, max_size=4),
    "sequence_bias": st.lists(st.tuples(run, st.sampled_from([-2.0, 3.0])).map(list), min_size=1, max_size=1),
    "min_length": st.integers(1, 7),
    "min_new_tokens": st.integers(1, 4),
    "forced_bos_token_id": st.integers(2, 5),
    "forced_eos_token_id": st.just(2),
    "suppress_tokens": st.lists(st.integers(6, 9), min_size=1, max_size=2),
    "begin_suppress_tokens": st.lists(token, min_size=1, max_size=4),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@settings(max_examples=120)
@given(run, st.fixed_dictionaries({}, optional=RULES))
@torch.no_grad()
def test_any_mix_of_rules_gives_the_tokens_of_generate(prompt, rules):
    def advance(tokens):
        return MODEL(torch.tensor([[*prompt, *tokens]])).logits[0, -1].numpy()

    few = torch.zeros(57).index_fill(0, torch.arange(2, 10), 4)  # So that the rules have repeats to act on.
    with MODEL.lm_head.register_forward_hook(lambda _, __, logits: logits + few):
        expected = MODEL.generate(torch.tensor([prompt]), max_new_tokens=8, **rules)[0, len(prompt) :].tolist()
        assert decode(advance, 8, Rules([2], (), ScoreRules(**rules)), prompt).tokens == expected
