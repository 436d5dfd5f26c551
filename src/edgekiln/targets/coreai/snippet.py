"""Writes the Swift code that calls a shipped asset. It has not been compiled."""

from edgekiln.host.release.manifest import ShippedGraph
from edgekiln.targets.snippets import fenced, quoted, variable


def snippet(graph: ShippedGraph) -> str:
    function, signature = next(iter(graph.functions.items()))
    lines = [
        "import CoreAI  // A beta, for iOS 27 and macOS 27. Its names may still change.",
        "",
        f'let model = try await AIModel(contentsOf: folder.appending(path: "{graph.artifact}"))',
        f'let function = try model.loadFunction(named: "{function}")!',
        "// Each input is an array of its type.",
        "var outputs = try await function.run(inputs: [",
        *(
            f"    {quoted(name)}: NDArray(scalars: {variable(name, 'values')}, shape: {kind.shape}),"
            for name, kind in signature.inputs.items()
        ),
        "])",
        *(f"let {variable(name, 'output')} = outputs.remove({quoted(name)})!.ndArray!" for name in signature.outputs),
    ]
    return f"This code has not been compiled.\n\n{fenced('swift', lines)}"
