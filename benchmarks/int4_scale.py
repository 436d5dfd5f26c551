"""The time and memory of each job, for a seeded model with the shape of Llama 3.2 1B in int4."""

import json
import sys
import tempfile
from pathlib import Path

from harness import build, timed

_SAVE = """
import torch, transformers
torch.manual_seed(0)
sizes = dict(hidden_size=2048, intermediate_size=8192, num_hidden_layers=16, num_attention_heads=32)
config = transformers.LlamaConfig(**sizes, num_key_value_heads=8, vocab_size=49152, tie_word_embeddings=True)
transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained("source")
transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").save_pretrained("source")
"""
# Random weights have no likeliest token to agree on, and round far worse than trained ones.
_GATES = {"label_agreement": 0, "kl_mean": 0.5, "rel_l2_mean": 0.8, "perplexity_ratio": 1.5}


def make(project: Path) -> None:
    timed([str(Path(sys.executable).with_name("edgekiln")), "init", ".", "--example", "chat"], project)
    timed([sys.executable, "-c", _SAVE], project)
    (project / "data/evaluation.txt").write_text("What is the largest ocean?\nList the days of the week.\n")
    graph = {"model": "big", "part": "decoder", "buckets": [32], "cache_length": 128, "quantization": {"tokens": 1024}}
    config = {
        "models": {"big": {"task": "causal-lm", "source": "source", "generation": {"max_new_tokens": 8}}},
        "graphs": {"decoder": graph},
        "releases": {"android": {"target": "onnx", "runtime": "genai", "graphs": {"decoder": "int4"}, "gates": _GATES}},
    }
    (project / "config.yaml").write_text(json.dumps(config))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        make(place := Path(sys.argv[1] if sys.argv[1:] else temporary))
        run = build("results/release/android", place)
        for job in map(json.loads, (place / "logs/jobs.jsonl").read_text().splitlines()):
            print(f"{job['seconds']:6.0f} s {job['peak_mb']:6} MB  {job['output']}")
        print(f"{run.seconds:6.0f} s {run.peak_mb:6} MB  in all")
