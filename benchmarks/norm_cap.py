"""How the cap on scaled norm inputs affects fp16 error, on the calibration texts. Run `make` first."""

import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
import torch
from harness import DEFAULT, ROOT
from transformers import AutoModel, AutoTokenizer

from edgekiln.calibration.decisions import Calibration, NormDecision
from edgekiln.commands.rules import read_rules
from edgekiln.graphs.graph import Graph
from edgekiln.host.release.provenance import Provenance
from edgekiln.host.tasks.text_encoder import EncoderHost
from edgekiln.targets.coreml.build.link import Compiled, Contents, build_package
from edgekiln.targets.coreml.build.lowering import Lowering
from edgekiln.targets.coreml.run import EmulatedRunner
from edgekiln.weights.tensor_file import Weights

CHOICES = [(32, False), (128, False), (240, False), (8, True), (32, True), (128, True)]


def link(path: Path, cap: float, per_token: bool) -> int:
    """Gives the number of norms that are scaled per token."""
    job = read_rules().rules.jobs_now().job("results/coreml/encoder_static_fp16.mlpackage")
    inputs = job.inputs
    ranges = Calibration.load(inputs["calibration"]).measurements
    decisions = {name: NormDecision.of(measured, cap) for name, measured in ranges.items()}
    for decision in decisions.values():
        decision.per_token &= per_token
    graphs = {name: Graph.load(path) for name, path in job.group("traces").items()}
    contents = Contents(graphs, Weights(inputs["weights"]), decisions, Lowering(**job.params["lowering"]))
    compiled = Compiled(Graph.load(inputs["template"]), inputs["program"])
    build_package(path, contents, compiled, Provenance.load(inputs["provenance"]))
    return sum(decision.per_token for decision in decisions.values())


@torch.inference_mode()
def main() -> None:
    texts = Path(DEFAULT.calibration).read_text().splitlines()[::3]
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT.source, revision=DEFAULT.revision)
    model = AutoModel.from_pretrained(DEFAULT.source, revision=DEFAULT.revision, use_kernels=False)
    expected = [model(**tokenizer(text, return_tensors="pt"))[0][0].numpy() for text in texts]
    print("| Cap | Norms scaled per token | Median rel-L2 | With subnormals flushed |\n|---|---|---|---|")
    for cap, per_token in CHOICES:
        with tempfile.TemporaryDirectory() as folder:
            package = Path(folder, "trial.mlpackage")
            count, medians = link(package, cap, per_token), []
            for flush in (False, True):
                host = EncoderHost(
                    Path("results/host/encoder_static_fp16"), EmulatedRunner(package, flush_subnormals=flush)
                )
                errors = [
                    np.linalg.norm(host.encode(t) - e) / np.linalg.norm(e) for t, e in zip(texts, expected, strict=True)
                ]
                medians.append(np.median(errors))
        print(f"| {cap} | {count} | {medians[0]:.4f} | {medians[1]:.4f} |", flush=True)


if __name__ == "__main__":
    with chdir(ROOT):
        main()
