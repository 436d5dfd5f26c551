"""Cuts Whisper into an encoder and a cached decoder: with static shapes, and in the form that sherpa-onnx loads."""

import base64
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers.convert_slow_tokenizer import bytes_to_unicode

from edgekiln.graphs.masks import MASKED
from edgekiln.graphs.part import Part
from edgekiln.host.tasks.whisper import SELF_CACHE, WhisperFile
from edgekiln.tasks.stock import decoder as stock_decoder

_CROSS = ("n_layer_cross_k", "n_layer_cross_v")


def frames_of(config: Any) -> int:
    return 2 * config.max_source_positions


def memory(model: Any, mel: Tensor) -> list[Tensor]:
    """Gives each decoder layer's cross-attention keys, and values: [layers, 1, positions, width]."""
    hidden, layers = model.get_encoder()(mel).last_hidden_state, model.get_decoder().layers
    return [
        torch.stack([getattr(layer.encoder_attn, name)(hidden) for layer in layers]) for name in ("k_proj", "v_proj")
    ]


def by_head(x: Tensor, config: Any) -> Tensor:
    """Reshapes [layers, 1, positions, width] to [layers, heads, positions, size]."""
    return x.reshape(len(x), x.shape[2], config.decoder_attention_heads, -1).transpose(1, 2)


def static_encoder(model: Any) -> Part:
    def forward(mel: Tensor) -> dict[str, Tensor]:
        keys, values = memory(model, mel)
        return {"cross_keys": by_head(keys, model.config), "cross_values": by_head(values, model.config)}

    return Part(forward, {"mel": torch.zeros(1, model.config.num_mel_bins, frames_of(model.config))})


def static_decoder(model: Any, slots: int) -> Part:
    config = model.config

    def forward(mask: Tensor, **given: Tensor) -> dict[str, Tensor]:
        outputs = stock_decoder.cross_step(model, mask=torch.cat([mask, torch.zeros(1, 1, 1, 1)], -1), **given)
        return dict(zip(("logits", "new_keys", "new_values"), outputs, strict=True))

    sizes = dict.fromkeys(("keys", "values"), slots) | dict.fromkeys(
        ("cross_keys", "cross_values"), config.max_source_positions
    )
    caches = {name: by_head(_empty(config, size), config).contiguous() for name, size in sizes.items()}
    rows = {name: torch.zeros(1, 1, config.d_model) for name in ("x", "position")}
    return Part(forward, rows | {"mask": torch.zeros(1, 1, 1, slots)} | caches)


def sherpa_encoder(model: Any, metadata: Mapping[str, str]) -> Part:
    """sherpa-onnx sends fewer frames than Whisper was trained on, and ends them with zeros. Both become silence."""
    bins, frames = model.config.num_mel_bins, frames_of(model.config)

    def forward(mel: Tensor) -> dict[str, Tensor]:
        whole = torch.cat([mel, torch.zeros(1, bins, frames)], 2)[:, :, :frames]
        is_padding = whole.abs().amax(1, keepdim=True) == 0
        silence = (whole.masked_fill(is_padding, -2).amax((1, 2), keepdim=True) - 2).clamp(min=-1.5)
        return dict(zip(_CROSS, memory(model, torch.where(is_padding, silence, whole)), strict=True))

    return Part(forward, {"mel": torch.ones(1, bins, frames // 2)}, axes={"mel": ("", "", "frames")}, metadata=metadata)


def sherpa_decoder(model: Any, slots: int) -> Part:
    config, decoder = model.config, model.get_decoder()

    def forward(tokens: Tensor, offset: Tensor, **given: Tensor) -> dict[str, Tensor]:
        order, caches = torch.arange(tokens.shape[1]), [given[f"in_{name}"] for name in SELF_CACHE]
        empty = (torch.arange(slots) >= offset).float() + torch.zeros(tokens.shape[1], 1)
        mask = torch.cat([empty, (order > order[:, None]).float()], 1)[None, None] * MASKED
        x = decoder.embed_tokens(tokens)
        position = torch.nn.functional.embedding(offset + order, decoder.embed_positions.weight)[None]
        keys, values, cross_keys, cross_values = (
            by_head(each, config) for each in (*caches, *(given[name] for name in _CROSS))
        )
        logits, *new = stock_decoder.cross_step(
            model, x, mask, keys, values, position=position, cross_keys=cross_keys, cross_values=cross_values
        )
        written = [
            old.index_copy(2, offset + order, x.transpose(1, 2).flatten(2)[:, None])
            for old, x in zip(caches, new, strict=True)
        ]
        return {"logits": logits} | {f"out_{name}": x for name, x in zip(SELF_CACHE, written, strict=True)}

    inputs = {"tokens": torch.zeros(1, 3, dtype=torch.long)} | {
        f"in_{name}": _empty(config, slots) for name in SELF_CACHE
    }
    inputs |= {name: _empty(config, config.max_source_positions) for name in _CROSS}
    return Part(forward, inputs | {"offset": torch.zeros(1, dtype=torch.long)}, axes={"tokens": ("", "length")})


def sherpa_metadata(config: Any, settings: WhisperFile, blank_id: int, slots: int) -> dict[str, str]:
    first_language = list(settings.languages.values())[:1]
    values = {
        "model_type": "whisper",
        "n_mels": config.num_mel_bins,
        "n_text_layer": config.decoder_layers,
        "n_text_ctx": slots,
        "n_text_state": config.d_model,
        "n_vocab": config.vocab_size,
        "sot": settings.start_ids[0],
        "eot": settings.end_ids[0],
        "blank_id": blank_id,
        "translate": settings.tasks.get("translate", 0),
        "transcribe": settings.tasks.get("transcribe", 0),
        "is_multilingual": int(bool(settings.languages)),
        "no_timestamps": settings.no_timestamps_id,
        "no_speech": settings.no_timestamps_id - 1,
        "sot_sequence": [*settings.start_ids, *(first_language and [*first_language, settings.tasks["transcribe"]])],
        "all_language_tokens": list(settings.languages.values()),
        "all_language_codes": list(settings.languages),
    }
    return {key: ",".join(map(str, value)) if isinstance(value, list) else str(value) for key, value in values.items()}


def sherpa_tokens(vocabulary: Mapping[str, int]) -> str:
    """Writes sherpa-onnx's tokens.txt, which has each token's bytes in base64."""
    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    ordered = sorted((index, token) for token, index in vocabulary.items() if token)
    return "".join(f"{base64.b64encode(bytes(map(byte_of.__getitem__, token))).decode()} {i}\n" for i, token in ordered)


def _empty(config: Any, positions: int) -> Tensor:
    return torch.zeros(config.decoder_layers, 1, positions, config.d_model)
