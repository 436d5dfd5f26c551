"""What fp16 loses in our Core ML executor, on Qualcomm's simulator and in Apple's Core AI runtime.

First operator by operator, then for all-MiniLM-L6-v2 with and without the rewrites that follow from that.
An argument names a project of that model, as `edgekiln init --target coreml` writes it.
"""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from safetensors.torch import save_file
from torch.nn import functional

from edgekiln.calibration.decisions import Calibration
from edgekiln.graphs.capture.trace import trace
from edgekiln.graphs.graph import Graph
from edgekiln.graphs.part import Part
from edgekiln.host.hosts import open_host
from edgekiln.host.release.provenance import Provenance
from edgekiln.host.runner import Runner
from edgekiln.parity.measuring.rewritten import RewrittenRunner
from edgekiln.targets.coreai import lowering
from edgekiln.targets.coreai.convert import convert
from edgekiln.targets.coreai.run import AssetRunner
from edgekiln.targets.coreml.build.link import Contents, build_package
from edgekiln.targets.coreml.build.lowering import Lowering
from edgekiln.targets.coreml.run import EmulatedRunner
from edgekiln.targets.qnn import rewrites as forms
from edgekiln.targets.qnn.build.compile import compile_context
from edgekiln.targets.qnn.run import ContextRunner
from edgekiln.targets.qnn.typed import typed_functions
from edgekiln.weights.tensor_file import Weights

COLUMNS = ("Executor", "Executor, Core AI's rounding", "Core AI", "Qualcomm")
NOWHERE = Provenance(repository=None, revision=None)
TEXTS = 6


def runners(graph: Graph, inputs: dict[str, Path], scratch: Path, *, is_hardened: bool) -> Iterator[Runner]:
    """One for each of COLUMNS."""
    folder, graphs = Path(tempfile.mkdtemp(dir=scratch)), {"L32": graph}
    norms = Calibration.load(inputs["calibration"]).decisions if "calibration" in inputs else {}
    contents = Contents(
        graphs, Weights(inputs["weights"]), norms, Lowering("fp16", bool(norms), "iOS18"), is_hardened=True
    )
    with ExitStack() as patches:
        if not is_hardened:
            patches.enter_context(patch("edgekiln.targets.coreml.build.hardening.hardened", lambda function: function))
            patches.enter_context(patch.object(lowering, "_as_convolution", lambda *_: None))
            patches.enter_context(patch.object(forms, "_IN_FP16", {}))
        build_package(folder / "a.mlpackage", contents, None, NOWHERE)
        convert(lowering.lowered(graphs, inputs, "fp16"), "fp16", NOWHERE, folder / "a.aimodel")
        places = folder / "a.onnx", folder / "a.context", "a.context"
        compile_context(typed_functions(graphs, inputs, "fp16"), "SM8750", NOWHERE, *places)
    emulated = EmulatedRunner(folder / "a.mlpackage")
    yield from (
        emulated,
        emulated.variants()["every_hardware_quirk"].variants()["vendor_rounding"],
        AssetRunner(folder / "a.aimodel"),
        ContextRunner(places[0]),
    )


def error(actual: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def operators(scratch: Path) -> Iterator[list[str]]:
    def drawn(*shape: int, spread: float = 1, mean: float = 0) -> torch.Tensor:
        return (torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))) * spread + mean).half().float()

    weight, keys = drawn(64, 1536, spread=0.05), drawn(1, 128, 64)
    cases: dict[str, tuple[Callable[[torch.Tensor], torch.Tensor], torch.Tensor]] = {
        "Linear layer of 1,536 inputs": (lambda x: functional.linear(x, weight), drawn(1, 32, 1536)),
        "Product over 64 terms": (lambda x: x @ (keys + x[:, :1] * 0).mT, drawn(1, 32, 64)),
        "GELU": (functional.gelu, drawn(1, 32, 1536, spread=1.5, mean=-2)),
        "SiLU": (functional.silu, drawn(1, 32, 1536, spread=1.5, mean=-2)),
        "Softmax": (lambda x: x.softmax(-1), drawn(1, 4, 128, 128, spread=3)),
        "Layer norm": (lambda x: functional.layer_norm(x, (768,)), drawn(1, 32, 768)),
    }
    save_file({}, scratch / "weights", {"base_prefix": "", "ties": "{}"})
    for name, (function, x) in cases.items():
        part = Part(lambda x, function=function: {"y": function(x)}, {"x": x.clone()})
        graph = trace(torch.nn.Module(), lambda _, part=part: part, 1, host_lookup=False)
        for is_hardened in (False, True) if name.startswith(("Linear", "GELU", "SiLU")) else (False,):
            each = runners(graph, {"weights": scratch / "weights"}, scratch, is_hardened=is_hardened)
            errors = (error(runner.run("L32", {"x": x.numpy()})["y"], function(x).numpy()) for runner in each)
            yield [name + ", rewritten" * is_hardened, *(f"{value:.4f}" for value in errors)]


def whole_model(project: Path, scratch: Path) -> Iterator[list[str]]:
    results = project / "results"
    inputs = {
        "weights": next(results.glob("weights/*/model.safetensors")),
        "calibration": next(results.glob("calibration/*")),
    }
    graph = Graph.load(results / "graphs/encoder_static/L32.graph")
    texts = [text for text in (project / "data/evaluation.txt").read_text().splitlines() if 0 < len(text) < 90][:TEXTS]

    def outputs(runner: Runner) -> list[np.ndarray]:
        return list(map(open_host(results / "host/encoder_static_fp16", runner, truncate=True).encode, texts))

    expected = outputs(RewrittenRunner({"L32": graph}, Weights(inputs["weights"]), "fp32", None))
    for is_hardened in (False, True):
        errors = (
            map(error, outputs(each), expected) for each in runners(graph, inputs, scratch, is_hardened=is_hardened)
        )
        yield ["MiniLM" + ", rewritten" * is_hardened, *(f"{np.mean(list(each)):.4f}" for each in errors)]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        project = Path(sys.argv[1]) if sys.argv[1:] else Path(folder, "project")
        if not project.exists():
            model = ["--model", "sentence-transformers/all-MiniLM-L6-v2", "--target", "coreml"]
            subprocess.run(["edgekiln", "init", project, *model], check=True)
            subprocess.run(["snakemake", "-j2", "results/parity/apple.json"], cwd=project, check=True)
        rows = [["", *COLUMNS], ["---"] * 5, *operators(Path(folder)), *whole_model(project, Path(folder))]
        print(*(f"| {' | '.join(row)} |" for row in rows), sep="\n")
