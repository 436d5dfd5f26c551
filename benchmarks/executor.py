"""The Core ML executor against stock torch fp32, per sample. Run `make` first."""

import statistics
import time
from collections.abc import Callable

import torch
from harness import DEFAULT, ROOT
from transformers import AutoModel

import edgekiln.host


def median_seconds(*calls: Callable[[], object]) -> list[float]:
    """Interleaved, so that both see the same load. The first round warms up."""
    rounds = []
    for _ in range(10):
        rounds.append([])
        for call in calls:
            started = time.perf_counter()
            call()
            rounds[-1].append(time.perf_counter() - started)
    return [statistics.median(times) for times in zip(*rounds[1:], strict=True)]


@torch.inference_mode()
def main() -> None:
    torch.set_num_threads(2)
    host = edgekiln.host.load(ROOT / "results/release/apple")
    model = AutoModel.from_pretrained(DEFAULT.source, revision=DEFAULT.revision, use_kernels=False)
    print("| Tokens | torch fp32, ms | Executor, ms | Ratio |\n|---|---|---|---|")
    for length in host.buckets:
        ids = list(range(1000, 1000 + length))
        theirs, ours = median_seconds(lambda i=ids: model(torch.tensor([i])), lambda i=ids: host.encode_ids(i))
        print(f"| {length} | {theirs * 1000:.0f} | {ours * 1000:.0f} | {ours / theirs:.2f} |")


if __name__ == "__main__":
    main()
