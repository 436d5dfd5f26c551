"""Writes the Swift code that calls a shipped package. It has not been compiled."""

from pathlib import Path

from edgekiln.host.release.manifest import ShippedGraph
from edgekiln.targets.snippets import fenced, quoted, variable

_UNITS = {"all": "all", "cpu_only": "cpuOnly", "cpu_and_gpu": "cpuAndGPU", "cpu_and_ne": "cpuAndNeuralEngine"}
_TYPES = {"float16": "Float16", "float32": "Float", "int32": "Int32"}


def snippet(graph: ShippedGraph) -> str:
    function, signature = next(iter(graph.functions.items()))
    lines = ["import CoreML", "import Vision"][: 1 + ("image_input" in graph.needs)]
    lines += ["", "let configuration = MLModelConfiguration()"]
    lines += [] if "function" in graph.needs else [f'configuration.functionName = "{function}"']
    lines += [
        f"configuration.computeUnits = .{_UNITS[graph.runner_options['compute_units']]}",
        f'let url = Bundle.main.url(forResource: "{Path(graph.artifact).stem}", withExtension: "mlmodelc")!',
        "let model = try MLModel(contentsOf: url, configuration: configuration)",
    ]
    if "image_input" in graph.needs:
        kind = (
            "VNClassificationObservation" if "probabilities" in signature.outputs else "VNCoreMLFeatureValueObservation"
        )
        lines += [
            "let request = VNCoreMLRequest(model: try VNCoreMLModel(for: model))",
            "request.imageCropAndScaleOption = .scaleFill  // Resize and crop the picture first, as said above.",
            "try VNImageRequestHandler(cgImage: picture).perform([request])",
            f"let results = request.results as! [{kind}]",
        ]
    else:
        lines.append("let inputs = try MLDictionaryFeatureProvider(dictionary: [")
        lines += [
            f"    {quoted(name)}: MLMultiArray(MLShapedArray<{_TYPES[kind.dtype]}>("
            f"scalars: {variable(name, 'values')}, shape: {kind.shape})),"
            for name, kind in signature.inputs.items()
        ]
        lines += ["])", "let outputs = try model.prediction(from: inputs)"]
        lines += [
            f"let {variable(name, 'output')} = outputs.featureValue(for: {quoted(name)})!.multiArrayValue!"
            for name in signature.outputs
        ]
    return f"This code has not been compiled.\n\n{fenced('swift', lines)}"
