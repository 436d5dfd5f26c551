"""Writes a code predictor of Qwen3-TTS's shape and layout, with seeded weights, and seeded frames for it."""

import json
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from transformers import Qwen3Config

from edgekiln.tasks.code_predictor import Predictor

WIDTH, CODEBOOKS = 1024, 15
SIZES = {"hidden_size": WIDTH, "intermediate_size": 3072, "num_hidden_layers": 5, "vocab_size": 2048}
ATTENTION = {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128, "rope_theta": 1e6}


def seeded(name: str, shape: torch.Size) -> torch.Tensor:
    if len(shape) == 1:
        return 1 + 0.1 * torch.randn(shape)
    return torch.randn(shape) / (1 if "embedding" in name else shape[1] ** 0.5)


if __name__ == "__main__":
    torch.manual_seed(0)
    for folder in ("source", "data"):
        Path(folder).mkdir(exist_ok=True)
    talker = {"hidden_size": WIDTH, "code_predictor_config": SIZES | ATTENTION | {"num_code_groups": CODEBOOKS + 1}}
    Path("source/config.json").write_text(json.dumps({"model_type": "qwen3_tts", "talker_config": talker}, indent=2))
    tensors = Predictor(Qwen3Config(**SIZES, **ATTENTION), CODEBOOKS, WIDTH).state_dict()
    weights = {f"talker.code_predictor.{name}": seeded(name, tensor.shape) for name, tensor in tensors.items()}
    save_file(weights, "source/model.safetensors")
    for split, count in (("calibration", 20), ("evaluation", 100)):
        np.save(f"data/{split}.npy", torch.randn(count, 2, WIDTH).numpy())
