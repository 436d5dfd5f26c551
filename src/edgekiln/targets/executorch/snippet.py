"""Writes the C++ code that calls a shipped program. It has not been compiled."""

from edgekiln.host.release.manifest import ShippedGraph

_TYPES = {
    "float32": "Float",
    "int64": "Long",
    "int32": "Int",
    "int16": "Short",
    "int8": "Char",
    "uint8": "Byte",
    "bool": "Bool",
}


def snippet(graph: ShippedGraph) -> str:
    function, signature = next(iter(graph.functions.items()))
    lines = [
        "#include <executorch/extension/module/module.h>",
        "#include <executorch/extension/tensor/tensor.h>",
        "",
        "using namespace executorch::extension;",
        "using executorch::aten::ScalarType;",
        "",
        f'Module module("{graph.artifact}");',
        "// Each input is a std::vector of its type. The sizes that vary are ints.",
    ]
    for name, kind in signature.inputs.items():
        shape = ", ".join(str(size) if size > 0 else f"{name}_size{axis}" for axis, size in enumerate(kind.shape))
        lines.append(f"auto {name}_tensor = from_blob({name}.data(), {{{shape}}}, ScalarType::{_TYPES[kind.dtype]});")
    tensors = ", ".join(f"{name}_tensor" for name in signature.inputs)
    lines += [f'auto outputs = module.execute("{function}", std::vector<executorch::runtime::EValue>{{{tensors}}});']
    lines += ['if (!outputs.ok()) throw std::runtime_error("The call failed.");']
    lines += [f"auto {name} = outputs->at({index}).toTensor();" for index, name in enumerate(signature.outputs)]
    return "\n".join(["```cpp", *lines, "```"])


def llm_snippet(graph: ShippedGraph) -> str:
    return f"""ExecuTorch's LLM runner takes a prompt that is already in the chat template.
The program names its stop tokens.
For one message from the user, put `prefix` and `suffix` from `{graph.host}/host.json` around it.

```kotlin
val module = LlmModule(folder.resolve("model.pte").path, folder.resolve("tokenizer.json").path, 0f)
module.generate(prompt, {graph.functions["forward"].cache_length}, callback)
```"""
