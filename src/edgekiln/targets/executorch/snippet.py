"""Writes the C++ code that calls a shipped program, and the Kotlin code for ExecuTorch's LLM runner."""

from edgekiln.host.release.manifest import ShippedGraph
from edgekiln.targets.snippets import fenced, quoted, variable

_TYPES = {
    "float32": ("float", "Float"),
    "float64": ("double", "Double"),
    "int64": ("int64_t", "Long"),
    "int32": ("int32_t", "Int"),
    "int16": ("int16_t", "Short"),
    "int8": ("int8_t", "Char"),
    "uint8": ("uint8_t", "Byte"),
    "bool": ("uint8_t", "Bool"),  # A std::vector<bool> packs its values into bits.
}
_ON_IOS = (
    "On iOS, link {libraries} and name each with `-force_load` in the linker flags. They register themselves, so the "
    "linker would drop them."
)


def snippet(graph: ShippedGraph) -> str:
    function, signature = next(iter(graph.functions.items()))
    parameters, tensors = ["    Module& module"], []
    for name, kind in signature.inputs.items():
        values, shape = variable(name, "values"), variable(name, "shape")
        element, scalar = _TYPES[kind.dtype]
        parameters.append(f"    std::vector<{element}>& {values}")
        if -1 in kind.shape:
            parameters.append(f"    std::vector<int> {shape}")
        else:
            shape = f"{{{', '.join(map(str, kind.shape))}}}"
        tensors.append(f"      from_blob({values}.data(), {shape}, executorch::aten::ScalarType::{scalar}),")
    lines = [
        "#include <executorch/extension/module/module.h>",
        "#include <executorch/extension/tensor/tensor.h>",
        "",
        "#include <stdexcept>",
        "",
        "using namespace executorch::extension;",
        "",
        f"// Open the program once, as Module module(folder + {quoted('/' + graph.artifact)}).",
        f"// The result is {', '.join(map(quoted, signature.outputs))}. Each holds until the next call.",
        "std::vector<executorch::runtime::EValue> call(",
        ",\n".join(parameters) + ") {",
        "  std::vector<TensorPtr> tensors{",
        *tensors,
        "  };",
        "  std::vector<executorch::runtime::EValue> inputs(tensors.begin(), tensors.end());",
        f"  auto outputs = module.execute({quoted(function)}, inputs);",
        '  if (!outputs.ok()) throw std::runtime_error("The call failed.");',
        "  return *outputs;",
        "}",
    ]
    libraries = "`backend_xnnpack`, `kernels_optimized` and, for int4, `kernels_quantized`"
    return f"{fenced('cpp', lines)}\n\n{_ON_IOS.format(libraries=libraries)}"


def llm_snippet(graph: ShippedGraph) -> str:
    slots = graph.functions["forward"].cache_length or 0
    libraries = "`executorch_llm`, `backend_xnnpack`, `kernels_llm`, `kernels_optimized` and `kernels_quantized`"
    return f"""The app brings `org.pytorch:executorch-android`. It takes a prompt that is framed as above.

```kotlin
import java.io.File
import org.pytorch.executorch.extension.llm.LlmCallback
import org.pytorch.executorch.extension.llm.LlmModule

fun open(folder: File) = LlmModule(folder.resolve("model.pte").path, folder.resolve("tokenizer.json").path, 0f)

fun generate(module: LlmModule, prompt: String, stopTokens: Set<String>): String {{
    val text = StringBuilder()
    val callback = object : LlmCallback {{
        override fun onResult(result: String) {{
            if (result !in stopTokens) text.append(result)
        }}
    }}
    module.resetContext() // Or the last call's text would stay in the cache.
    // The most tokens with the prompt, which the cache must hold; no echo; greedy; no start or end tokens added.
    module.generate(prompt, {slots - 1}, callback, false, 0f, 0, 0)
    return text.trimStart().toString()
}}
```

{_ON_IOS.format(libraries=libraries)}"""
