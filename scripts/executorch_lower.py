"""Write an ExecuTorch program from the graphs, the weights and the decisions."""

from edgekiln.pipeline.execute import main
from edgekiln.pipeline.job import Job


def build(job: Job) -> None:
    from edgekiln.graphs.graph import Graph
    from edgekiln.host.runner import DYNAMIC
    from edgekiln.quantization.decisions import Decisions
    from edgekiln.targets.executorch.lower import lower
    from edgekiln.targets.executorch.methods import Methods
    from edgekiln.weights.provenance import Provenance
    from edgekiln.weights.tensor_file import Weights

    inputs, settings = job.inputs, job.settings
    bound = Methods(
        Weights(inputs["weights"]), Decisions.load(inputs["decisions"]).layers if "decisions" in inputs else {}
    )
    methods = {name: bound.of_bucket(Graph.load(inputs[name])) for name in settings["functions"]}
    methods = methods or {DYNAMIC: bound.of_any_length(inputs["dynamic"], settings["limit"])}
    lower(
        methods, settings["backend"], settings["recipe"], Provenance.load(inputs["provenance"]), job.outputs["artifact"]
    )


if __name__ == "__main__":
    main(build)
