"""Shows the values inside a saved ONNX file, by running a copy in which they are outputs too."""

from pathlib import Path

import onnx
import onnxruntime

from edgekiln.graphs.labels import label_in
from edgekiln.host.runner import Arrays, Observer


def watch(path: Path, inputs: Arrays, options: onnxruntime.SessionOptions, observe: Observer) -> None:
    model = onnx.load(path, load_external_data=False)
    makers: dict[str, str | None] = {}
    wanted: dict[str, str] = {}  # The values that one module hands to another.
    for node in model.graph.node:
        module = label_in(node.name)
        wanted |= {value: maker for value in node.input if (maker := makers.get(value)) and maker != module}
        makers |= dict.fromkeys(node.output, module)
    wanted |= {output.name: maker for output in model.graph.output if (maker := makers.get(output.name))}
    present = {output.name for output in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=value) for value in wanted if value not in present)
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(path.parent))
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    for module, values in zip(wanted.values(), session.run(list(wanted), dict(inputs)), strict=False):
        if not isinstance(values, list):
            observe(module, values)
