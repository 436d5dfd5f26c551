"""The built-in tasks and targets. Entries are names, so that looking one up imports nothing."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TaskEntry:
    task: str  # module:class
    parts: tuple[str, ...]
    targets: tuple[str, ...] | None = None  # Set if the task's engine loads only these.
    keys: tuple[str, ...] = ()  # Of a model's settings, those that not every task has.
    served_on: str | None = None  # The target on which parity runs through the C++ runner.


@dataclass(frozen=True)
class TargetEntry:
    runner: str  # module:function that opens a saved artifact
    recipes: tuple[str, ...]
    jobs: str  # module:class that plans its artifacts
    needs_buckets: bool = False


TASKS = {
    "text-encoder": TaskEntry("edgekiln.tasks.text_encoder:TextEncoder", ("encoder",), keys=("head",)),
    "ctc": TaskEntry("edgekiln.tasks.ctc:WaveformCtc", ("encoder",), ("onnx",), keys=("tokens",)),
    "seq2seq": TaskEntry("edgekiln.tasks.seq2seq:Seq2Seq", ("encoder", "decoder"), keys=("generation",)),
    "causal-lm": TaskEntry("edgekiln.tasks.causal_lm:CausalLM", ("decoder",), keys=("generation",)),
    "code-predictor": TaskEntry("edgekiln.tasks.code_predictor:CodePredictor", ("decoder",), served_on="executorch"),
}

TARGETS = {
    "coreml": TargetEntry(
        "edgekiln.targets.coreml.run:open_package",
        ("fp16", "fp32", "int8", "lut6", "lut4"),
        "edgekiln.pipeline.targets.coreml:CoreMLJobs",
        needs_buckets=True,
    ),
    "onnx": TargetEntry(
        "edgekiln.targets.onnx.run:OnnxRunner", ("fp32", "int8"), "edgekiln.pipeline.targets.onnx:OnnxJobs"
    ),
    "executorch": TargetEntry(
        "edgekiln.targets.executorch.run:ProgramRunner",
        ("fp32", "int8"),
        "edgekiln.pipeline.targets.executorch:ExecuTorchJobs",
    ),
}
QUANTIZED = ("int8", "lut6", "lut4")
