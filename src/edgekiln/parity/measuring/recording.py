"""Records what ships with a release to be replayed: the golden calls, and the test vectors."""

from collections.abc import Sequence
from pathlib import Path

from edgekiln.host.images import read_image
from edgekiln.host.release.golden import save_golden
from edgekiln.host.replay import record
from edgekiln.host.runner import Arrays
from edgekiln.host.vectors import VECTORS, Input, Vectors
from edgekiln.parity.measuring.hosted import HostedRunner
from edgekiln.tasks.samples import Sample
from edgekiln.tasks.task import Task, Trial

# How far another CPU may be from the one that recorded a vector, relative to the values. Rounding to 8 bits turns the
# last bit of a sum into a whole step, so two correct runs are about as far apart as each is from the model.
_TOLERANCES = {"fp32": 1e-3, "fp16": 0.06}
_IF_QUANTIZED = 0.15
_SHARED_SAMPLES = 4


def record_golden(artifact: HostedRunner, golden: Path, trials: Sequence[Trial]) -> None:
    calls: dict[str, tuple[Arrays, Arrays]] = {}
    for trial in trials:
        if artifact.attempt(trial, keep_calls=True) is not None:
            calls |= artifact.calls
    golden.mkdir()
    for function, call in calls.items():
        save_golden(golden, function, *call)
    # DVC cannot track an empty folder, which a failed measurement would leave.
    (golden / "executed_by.txt").write_text(f"{artifact.executed_by}\n")


def record_vectors(artifact: HostedRunner, golden: Path, task: Task, recipe: str, shared: Sequence[Sample]) -> None:
    """A few of the `shared` samples become vectors too, if they are plain texts or pictures."""
    if artifact.problem:
        return
    try:
        host = artifact.new_host()
        inputs = task.vector_inputs(host, golden)
        if inputs and type(host).client_calls(artifact.spec.host_files):
            inputs |= inputs_of(shared[:_SHARED_SAMPLES], golden)
        if inputs:
            Vectors(graphs={"": record(host, inputs, golden, tolerance_of(recipe))}).save(golden / VECTORS)
    except Exception as error:  # An app may well be given such an input.
        artifact.fail("its test vectors", error)


def tolerance_of(recipe: str) -> float:
    return _TOLERANCES.get(recipe, _IF_QUANTIZED)


def inputs_of(samples: Sequence[Sample], folder: Path) -> dict[str, Input]:
    """A picture is saved as the host decodes it, since no two JPEG decoders give quite the same pixels."""
    inputs = {}
    for number, sample in enumerate(samples, 1):
        inputs[sample.name] = Input(text=sample.text, pair=sample.pair)
        if sample.files:
            inputs[sample.name].file = f"sample_{number}.png"
            read_image(sample.files[0]).save(folder / f"sample_{number}.png", compress_level=1)
    return inputs
