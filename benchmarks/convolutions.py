"""ResNet-50's searched int8, against onnxruntime's quantize_static and ExecuTorch's PT2E recipe.

An argument names a built project of that model, with int8 releases `android` and `edge`. Default: examples/own-model.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"

import numpy as np
import torch
import transformers
import yaml
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer
from executorch.exir import to_edge_transform_and_lower
from executorch.runtime import Runtime
from onnxruntime import quantization
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from edgekiln.host.release.golden import load_golden
from edgekiln.host.runner import Arrays, Runner
from edgekiln.parity.measuring.costs import latency_of, rounds_ms
from edgekiln.targets.executorch.run import ProgramRunner
from edgekiln.targets.onnx.run import OnnxRunner

Call = Callable[[], object]


def quantize_static(fp32: Path, inputs: Arrays, scratch: Path) -> Call:
    """With unsigned activations, its fastest setting on x86. The ranges do not affect the speed."""

    class Once(quantization.CalibrationDataReader):
        left = iter([dict(inputs)])

        def get_next(self) -> Arrays | None:
            return next(self.left, None)

    quantization.quant_pre_process(fp32, scratch / "folded.onnx", skip_symbolic_shape=True)
    options = {"per_channel": True, "activation_type": quantization.QuantType.QUInt8}
    quantization.quantize_static(scratch / "folded.onnx", scratch / "static.onnx", Once(), **options)
    return _call(OnnxRunner(scratch / "static.onnx"), inputs)


def pt2e() -> Call:
    model = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50", return_dict=False).eval()
    example = (torch.rand(1, 3, 224, 224),)
    config = xnnpack_quantizer.get_symmetric_quantization_config(is_per_channel=True)
    quantizer = xnnpack_quantizer.XNNPACKQuantizer().set_global(config)
    prepared = prepare_pt2e(torch.export.export(model, example).module(), quantizer)
    prepared(*example)
    exported = torch.export.export(convert_pt2e(prepared), example)
    lowered = to_edge_transform_and_lower(exported, partitioner=[XnnpackPartitioner()]).to_executorch()
    program = Runtime.get().load_program(lowered.buffer)
    return lambda: program.load_method("forward").execute(example)


def _call(runner: Runner, inputs: Arrays) -> Call:
    ((function, signature),) = runner.functions.items()
    typed = {name: np.asarray(inputs[name], kind.dtype) for name, kind in signature.inputs.items()}
    return lambda: runner.run(function, typed)


def report(project: Path, scratch: Path) -> None:
    print("| Target | Gate | rel_l2_mean | Static weights | ms: fp32, ours, stock | Of the stock recipe's speed |")
    print("|---|---|---|---|---|---|")
    for release, target, runner in (("android", "onnx", OnnxRunner), ("edge", "executorch", ProgramRunner)):
        parity = json.loads((project / f"results/parity/{release}.json").read_bytes())
        ((graph, judged),), path = parity["graphs"].items(), project / next(iter(parity["artifacts"]))
        fp32 = path.with_stem(f"{graph}_fp32")
        ours, exact = runner(path), runner(fp32)
        inputs = load_golden(project / f"results/golden/{target}/{graph}_int8", next(iter(ours.functions)), "inputs")
        stock = quantize_static(fp32, inputs, scratch) if target == "onnx" else pt2e()
        times = rounds_ms(_call(exact, inputs), _call(ours, inputs), stock)
        against = latency_of(times[1], times[2])
        cells = [target, parity["verdict"], f"{parity['metrics']['rel_l2_mean']:.3f}"]
        cells += [f"{judged['treatments'].get('static', 0):.0%}", ", ".join(f"{np.median(each):.0f}" for each in times)]
        cells.append("{:.2f} ({:.2f} to {:.2f})".format(against.speedup, *against.speedup_spread or ()))
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        project = Path(sys.argv[1] if sys.argv[1:] else Path(folder, "resnet"))
        if not sys.argv[1:]:
            subprocess.run(
                [Path(sys.executable).with_name("edgekiln"), "init", project, "--example", "own-model"], check=True
            )
            config = yaml.safe_load((project / "config.yaml").read_text())
            targets = {"android": "onnx", "edge": "executorch"}
            config["releases"] = {name: {"target": t, "graphs": {"classifier": "int8"}} for name, t in targets.items()}
            (project / "config.yaml").write_text(yaml.safe_dump(config))
            subprocess.run([sys.executable, "-m", "snakemake", "-j2", "--keep-going"], cwd=project, check=False)
        report(project, Path(folder))


if __name__ == "__main__":
    main()
