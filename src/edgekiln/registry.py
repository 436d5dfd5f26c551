"""The built-in tasks and targets. Entries are names, so that looking one up imports nothing."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TaskEntry:
    task: str  # module:class
    parts: tuple[str, ...]
    targets: tuple[str, ...] | None = None  # Set if the task's engine loads only these.
    keys: tuple[str, ...] = ()  # Of a model's settings, those that not every task has.
    served_on: str | None = None  # The target on which parity runs through the C++ runner.
    names_files: bool = False  # Whether its samples do.
    extra: str | None = None  # The optional dependencies that it needs. A target needs those of its own name.


@dataclass(frozen=True)
class TargetEntry:
    runner: str  # module:function that opens a saved artifact
    recipes: tuple[str, ...]  # The default one first.
    jobs: str  # module:class that plans its artifacts
    other_route: str  # A setting to try when conversion is at fault.
    needs_buckets: bool = False


TASKS = {
    "text-encoder": TaskEntry("edgekiln.tasks.text_encoder:TextEncoder", ("encoder",), keys=("head",)),
    "ctc": TaskEntry(
        "edgekiln.tasks.ctc:WaveformCtc", ("encoder",), ("onnx",), keys=("tokens",), names_files=True, extra="speech"
    ),
    "seq2seq": TaskEntry("edgekiln.tasks.seq2seq:Seq2Seq", ("encoder", "decoder"), keys=("generation",)),
    "causal-lm": TaskEntry("edgekiln.tasks.causal_lm:CausalLM", ("decoder",), keys=("generation",)),
    "code-predictor": TaskEntry("edgekiln.tasks.code_predictor:CodePredictor", ("decoder",), served_on="executorch"),
    "image-choice": TaskEntry(
        "edgekiln.tasks.image_choice.task:ImageChoice", ("vision", "text"), keys=("choice",), names_files=True
    ),
}

TARGETS = {
    "coreml": TargetEntry(
        "edgekiln.targets.coreml.run:open_package",
        ("fp16", "fp32", "int8", "lut6", "lut4"),
        "edgekiln.pipeline.targets.coreml:CoreMLJobs",
        "`coreml.route: plain`",
        needs_buckets=True,
    ),
    "onnx": TargetEntry(
        "edgekiln.targets.onnx.run:OnnxRunner",
        ("fp32", "int8"),
        "edgekiln.pipeline.targets.onnx:OnnxJobs",
        "another `onnx.opset`",
    ),
    "executorch": TargetEntry(
        "edgekiln.targets.executorch.run:ProgramRunner",
        ("fp32", "int8"),
        "edgekiln.pipeline.targets.executorch:ExecuTorchJobs",
        "`executorch.backend: portable`",
    ),
}
QUANTIZED = ("int8", "lut6", "lut4")
