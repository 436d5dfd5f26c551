"""Sampling and chat templates, against transformers."""

import language_models
import numpy as np
import pytest
import torch
import transformers as tf
from hypothesis import given, strategies

from edgekiln.errors import KilnError
from edgekiln.host.generation.sampling import probabilities, sampler
from edgekiln.host.generation.settings import Sampling
from edgekiln.host.text.chat import ChatTemplate

MESSAGES = [{"role": "system", "content": " <b>{{ 1 }} "}, {"role": "user", "content": "東京"}]


@given(strategies.integers(0, 99), strategies.floats(0.1, 2), strategies.integers(1, 40), strategies.floats(0.05, 0.99))
def test_the_filters_are_those_of_generate(seed, temperature, top_k, top_p):
    scores = torch.randn(1, 30, generator=torch.Generator().manual_seed(seed)).double() * 2
    steps = [tf.TemperatureLogitsWarper(temperature), tf.TopKLogitsWarper(top_k), tf.TopPLogitsWarper(top_p)]
    expected = tf.LogitsProcessorList([*steps, tf.MinPLogitsWarper(0.05)])(None, scores).softmax(1)[0]
    settings = Sampling(temperature=temperature, top_k=top_k, top_p=top_p, min_p=0.05)
    np.testing.assert_allclose(probabilities(scores[0].numpy(), settings), expected, atol=1e-9)


def test_decoding_is_greedy_unless_asked_and_the_model_fills_in_the_rest():
    own, scores = Sampling(do_sample=True, top_k=2), np.array([0.0, 0.1, 0.2])
    assert sampler(own, None, None, None, None) is sampler(own, 0, 5, None, 1) is None
    assert sampler(Sampling(), None, None, None, 1) is None
    for draw, drawn in ((sampler(own, None, None, None, 1), {1, 2}), (sampler(own, None, 0, None, 1), {0, 1, 2})):
        assert {draw(scores) for _ in range(50)} == drawn
    with pytest.raises(KilnError, match="top_p is 2"):
        sampler(own, None, None, 2, None)


def test_a_template_has_what_transformers_gives_it():
    source = """{{ bos_token }}
    {% for m in messages %}
      {% if m.role == 'tool' %}{% break %}{% endif %}
      {% generation %}{{ m | tojson }}{{ m.content | trim }}{% endgeneration %}
    {% endfor %}{{ strftime_now('%Y') }}{{ tools is none }}{{ add_generation_prompt }}"""
    options = {"chat_template": source, "tokenize": False, "add_generation_prompt": True}
    expected = language_models.tokenizer().apply_chat_template(MESSAGES, **options)
    assert ChatTemplate(source, {"bos_token": "<|im_start|>"}).render(MESSAGES) == expected


def test_messages_that_a_template_cannot_take_are_refused():
    with pytest.raises(KilnError, match="no system turn"):
        ChatTemplate("{{ raise_exception('no system turn') }}", {}).render(MESSAGES)
    with pytest.raises(KilnError, match="a list of messages"):
        ChatTemplate("", {}).render(["Hello"])
