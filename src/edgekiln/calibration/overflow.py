"""Works out how large each module's values are in an fp16 graph, and which modules must stay in fp32."""

from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase

from edgekiln.calibration.decisions import FP16_MAX, MEASURED_OPS, NORM_OPS, Calibration, Widening
from edgekiln.calibration.streams import streams
from edgekiln.errors import KilnError, nearest
from edgekiln.graphs.graph import Graph


def peaks(graph: Graph, calibration: Calibration, *, scaled: bool) -> dict[str, float]:
    """Gives each operator's largest value, in the graph's order.

    Unless norms are `scaled`, theirs is the square of their input.
    """
    body = graph.body()
    found = {node.module: calibration.peaks[node.module] for node in body if node.module in calibration.peaks}
    if not scaled:
        norms = (node.module for node in body if node.op in NORM_OPS and node.module in calibration.measurements)
        return found | {norm: calibration.measurements[norm].absmax ** 2 for norm in norms}
    for stream in streams(graph):
        sums = (node for node in body if node.outputs[0] in stream.readers and node.op not in NORM_OPS)
        writers = (node for node in body if not stream.weights.isdisjoint(map(graph.weights.get, node.inputs)))
        for module in {node.module for node in (*sums, *writers)} & found.keys():
            found[module] /= stream.divisor(calibration.decisions)
    return found


def kept_in_fp32(
    graph: Graph,
    sizes: Mapping[str, float],
    named: Collection[str],
    target: str = "coreml",
    widened: Widening | None = None,
) -> list[str]:
    """Gives the modules that are `widened`, outgrow fp16 or lie in a `named` one, and readers of the last two kinds."""
    body = graph.body()
    modules = dict.fromkeys(node.module for node in body)

    def inside(module: str, name: str) -> bool:
        return fnmatchcase(f"{module}.", f"{name}.*")

    for name in named:
        if not any(inside(module, name) for module in modules):
            raise KilnError(
                f"config.yaml: `{target}.fp32_modules`: the graph has no '{name}'. {nearest(name, modules)}"
            )
    chosen = {module for module in modules if any(inside(module, name) for name in named)}
    wide = chosen | {module for module in modules if sizes.get(module, 0) > FP16_MAX}
    kept, large = {*wide, *(widened.modules if widened else ())}, set[str]()
    for node in body:
        reads_large = not large.isdisjoint(node.inputs)
        if reads_large:
            kept.add(node.module)
        if node.module in wide or (reads_large and node.op.partition(".")[0] not in MEASURED_OPS):
            large.update(node.outputs)
    return [module for module in modules if module in kept]
