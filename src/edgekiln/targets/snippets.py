"""Holds what the targets' snippets share. Each snippet is whole functions, so that it compiles as it stands."""

import json
import re

from edgekiln.host.runner import Signature

_BUFFERS = {"float32": "Float", "float64": "Double", "int64": "Long", "int32": "Int", "int16": "Short"}


def variable(tensor: str, role: str) -> str:
    """Names a variable after a tensor. With its role behind it, it is no keyword and no other name of the snippet."""
    return f"{re.sub(r'^(?=[0-9])|[^A-Za-z0-9]', '_', tensor)}_{role}"


def quoted(text: str) -> str:
    """Gives a string literal of C++ or Swift."""
    return json.dumps(text, ensure_ascii=False)


def in_kotlin(text: str) -> str:
    return quoted(text).replace("$", r"\$")


def fenced(language: str, lines: list[str]) -> str:
    return "\n".join([f"```{language}", *lines, "```"])


ONNXRUNTIME_IMPORTS = ["import ai.onnxruntime.*", "import java.io.File", "import java.nio.*", ""]


def onnxruntime_call(signature: Signature) -> list[str]:
    """Gives a Kotlin function that calls a session, for the targets that onnxruntime loads."""
    parameters, tensors = [], []
    for name, kind in signature.inputs.items():
        values, shape = variable(name, "values"), variable(name, "shape")
        parameters.append(f"    {values}: {_BUFFERS.get(kind.dtype, 'Byte')}Buffer,")
        if -1 in kind.shape:
            parameters.append(f"    {shape}: LongArray,")
        else:
            shape = f"longArrayOf({', '.join(map(str, kind.shape))})"
        # Bytes are taken for int8 unless their type is named.
        named = "" if kind.dtype in _BUFFERS else f", OnnxJavaType.{kind.dtype.upper()}"
        tensors.append(f"        {in_kotlin(name)} to OnnxTensor.createTensor(environment, {values}, {shape}{named}),")
    return [
        f"/** Read an output as `result[{in_kotlin(next(iter(signature.outputs)))}].get()`, and close the result. */",
        "fun call(",
        "    session: OrtSession,",
        *parameters,
        "): OrtSession.Result {",
        "    val inputs = mapOf(",
        *tensors,
        "    )",
        "    try {",
        "        return session.run(inputs)",
        "    } finally {",
        "        inputs.values.forEach { it.close() }",
        "    }",
        "}",
    ]
