"""Convert the dynamic graph to an ONNX model without weights."""

from edgekiln.pipeline.execute import main
from edgekiln.pipeline.job import Job


def build(job: Job) -> None:
    from edgekiln.targets.onnx.convert import convert

    convert(job.inputs["graph"], job.settings["opset"], job.outputs["program"])


if __name__ == "__main__":
    main(build)
