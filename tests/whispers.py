"""A seeded Whisper with windows of two seconds."""

import string
from pathlib import Path

import numpy as np
import soundfile
import tiny
import torch
import transformers as tf
from projects import Project

LETTERS = [*string.ascii_lowercase, "Ġ"]
SPECIAL = "endoftext startoftranscript en de translate transcribe nospeech notimestamps".split()
END, START, EN, DE, TRANSLATE, TRANSCRIBE, _, PLAIN = range(len(LETTERS), len(LETTERS) + len(SPECIAL))
SIZE = PLAIN + 102
# sherpa-onnx's features differ a little, and a seeded model has near ties that a trained one lacks.
GATES = {"sherpa_cer_increase": 0.5}


def clip(seed, seconds):
    random, time = np.random.default_rng(seed), np.arange(int(16_000 * seconds)) / 16_000
    tones = np.sin(2 * np.pi * random.uniform(200, 3000) * time * (1 + time / 3))
    return (0.3 * tones + 0.01 * random.normal(size=len(time))).astype(np.float32)


def project(folder, **generation):
    """Gives the project, and the text that transformers' `generate` gives for a clip."""
    sizes = {
        f"{side}_{key}": size
        for side in ("encoder", "decoder")
        for key, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 48))
    }
    ids = {"pad_token_id": END, "bos_token_id": END, "eos_token_id": END, "decoder_start_token_id": START}
    config = tf.WhisperConfig(
        vocab_size=SIZE, d_model=32, max_source_positions=100, max_target_positions=28, **sizes, **ids
    )
    model = tiny.randomise(tf.WhisperForConditionalGeneration(config), 1)
    with torch.no_grad():  # So that it says letters, and which ones depends on the clip.
        model.proj_out.weight[: len(LETTERS)] *= 5
        model.model.decoder.embed_positions.weight *= 20
        model.model.decoder.layers[0].encoder_attn.out_proj.weight *= 8
    model.generation_config = tf.GenerationConfig(
        **ids,
        max_length=11,
        begin_suppress_tokens=[END, 26],
        suppress_tokens=[START],
        is_multilingual=True,
        lang_to_id={"<|en|>": EN, "<|de|>": DE},
        task_to_id={"translate": TRANSLATE, "transcribe": TRANSCRIBE},
        no_timestamps_token_id=PLAIN,
        forced_decoder_ids=[[1, None], [2, TRANSCRIBE]],
        max_initial_timestamp_index=20,
    )
    model.generation_config.update(**generation)
    names = [*LETTERS, *(f"<|{name}|>" for name in SPECIAL)]
    tokenizer = tf.WhisperTokenizer(vocab={name: index for index, name in enumerate(names)}, merges=[])
    tokenizer.add_special_tokens({"additional_special_tokens": names[START:]})
    extractor = tf.WhisperFeatureExtractor(chunk_length=2)
    for each in (model, tokenizer, extractor):
        each.save_pretrained("source")
    Path("clips").mkdir()
    for seed in range(3):
        soundfile.write(f"clips/{seed}.wav", clip(seed, 1.9), 16_000)

    def stock(samples, **asked):
        whole = {"truncation": False, "padding": "longest"} if len(samples) > 32_000 else {}
        features = extractor(samples, sampling_rate=16_000, return_tensors="pt", **whole).input_features
        tokens = model.generate(features, return_timestamps=bool(whole), **asked)[0]
        return tokenizer.decode(tokens, skip_special_tokens=True).strip()

    made = Project.for_model(folder, "--samples", "clips")
    made.set("releases.android.gates", GATES)
    return made, stock
