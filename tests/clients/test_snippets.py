"""The code in a release's README compiles, and where this machine has its runtime, gives the golden outputs."""

import subprocess
from pathlib import Path

import every_task
import jvm
import language_models
import numpy as np
import owned
import pytest
from projects import APP

from edgekiln.host.release.golden import load_golden
from edgekiln.host.release.manifest import Manifest
from edgekiln.host.served import executorch_folder
from edgekiln.targets.qnn import snippet as qnn

# Its tensors have names that are keywords or the snippets' own variables, and types that are bytes.
_AWKWARD = """
inputs = {"class": Input(1, 16), "in": Input(1, 16, dtype="bool"), "session": Input(1, 16, dtype="uint8")}
outputs = ["outputs"]

def forward(self, model, **given):
    return model.first(given["class"] * given["in"] + given["session"].float() / 100)
"""


def awkward_release(folder, target):
    project = owned.project(folder, task=_AWKWARD)
    project.set("releases", {})
    project.set("graphs.net", {"model": project.settings()["graphs"]["net"]["model"]})
    draw = np.random.default_rng(0)
    for path in Path("data").glob("*/*.npy"):
        path.unlink()
        arrays = {"class": draw.normal(size=(1, 16)).astype(np.float32), "in": draw.random((1, 16)) < 0.5}
        np.savez(path.with_suffix(".npz"), **arrays, session=draw.integers(128, 256, (1, 16), np.uint8))
    project.set(f"models.{project.settings()['graphs']['net']['model']}.share_samples", True)
    assert project.ship(target, "net", "fp32")["reasons"] == []
    graph = Manifest.of(Path(APP)).graphs["net"]
    (function,) = graph.functions
    for name, array in load_golden(Path(APP, graph.golden), function, "inputs").items():
        array.tofile(f"{name}.bin")
    return graph, load_golden(Path(APP, graph.golden), function, "outputs")["outputs"].ravel()


def readme_code(language):
    return jvm.code_in(Path(APP, "README.md").read_text(), language)[-1]


@jvm.needed
def test_the_kotlin_for_onnx_gives_the_golden_output_and_that_for_the_npu_compiles(tmp_path):
    graph, expected = awkward_release(tmp_path, "onnx")
    main = f"""
fun bytes(name: String) = ByteBuffer.wrap(File("$name.bin").readBytes()).order(ByteOrder.LITTLE_ENDIAN)

fun main() = call(open(File("{APP}")), bytes("class").asFloatBuffer(), bytes("in"), bytes("session")).use {{
    println((it["outputs"].get() as OnnxTensor).floatBuffer.array().joinToString(" "))
}}"""
    on_npu = qnn.snippet(graph.model_copy(update={"needs": {"soc": "SM8650", "compiled_by": "2.40"}}))
    for needed in ("libcdsprpc.so", "useLegacyPackaging", "ADSP_LIBRARY_PATH", "com.qualcomm.qti:qnn-runtime"):
        assert needed in on_npu
    sources = {"Main.kt": readme_code("kotlin") + main, "Npu.kt": f"package npu\n{jvm.code_in(on_npu, 'kotlin')[0]}"}
    printed = jvm.run(jvm.compile_kotlin(sources), "MainKt")
    np.testing.assert_allclose(np.array(printed.split(), float), expected, atol=1e-5)


def test_the_cpp_for_executorch_gives_the_golden_output(tmp_path):
    graph, expected = awkward_release(tmp_path, "executorch")
    main = f"""
#include <cstdio>
template <class T> std::vector<T> read(const char* name) {{
  std::vector<T> values(16);
  return std::fread(values.data(), sizeof(T), 16, std::fopen(name, "rb")) ? values : std::vector<T>();
}}
int main() {{
  Module module("{APP}/{graph.artifact}");
  auto a = read<float>("class.bin");
  auto b = read<uint8_t>("in.bin"), c = read<uint8_t>("session.bin");
  auto y = call(module, a, b, c)[0].toTensor();
  for (int i = 0; i < y.numel(); i++) std::printf("%.9g ", y.const_data_ptr<float>()[i]);
}}"""
    Path("main.cpp").write_text(readme_code("cpp") + main)
    wheel = executorch_folder()
    includes = [f"-isystem{wheel}/include{inner}" for inner in ("", "/executorch/runtime/core/portable_type/c10")]
    libraries = [f"{wheel}/lib/libexecutorch{name}.so" for name in ("", "_kernels_optimized", "_backend_xnnpack")]
    flags = ["-std=c++17", "-DC10_USING_CUSTOM_GENERATED_MACROS", "-Wl,--no-as-needed", f"-Wl,-rpath,{wheel}/lib"]
    subprocess.run(["c++", "main.cpp", *flags, *includes, *libraries], check=True)
    np.testing.assert_allclose(np.array(subprocess.check_output(["./a.out"]).split(), float), expected, atol=1e-5)


def _speech(task):
    def build(folder):
        project = every_task.PROJECTS[task](folder)
        project.ship("onnx", None, None, graphs=list(project.settings()["graphs"]), gates=project.gates)

    return build


def _language_model(target, runtime):
    def build(folder):
        project = language_models.project(folder, language_models.model())
        project.ship(target, None, None, graphs=list(project.settings()["graphs"]), runtime=runtime)

    return build


@pytest.mark.real
@jvm.needed
@pytest.mark.parametrize(
    ("library", "build"),
    [
        ("org.pytorch:executorch-android:1.5.0", _language_model("executorch", "llm-runner")),
        ("com.microsoft.onnxruntime:onnxruntime-genai-android:0.18.0", _language_model("onnx", "genai")),
        ("com.k2fsa.sherpa.onnx:sherpa-onnx-android:2.0.4", _speech("whisper")),
        ("com.k2fsa.sherpa.onnx:sherpa-onnx-android:2.0.4", _speech("ctc")),
    ],
)
def test_the_kotlin_for_another_engine_compiles_against_its_android_library(tmp_path, library, build):
    build(tmp_path)
    if not (classes := jvm.fetched(library, "aar")):
        pytest.skip(f"Maven does not serve {library} here")
    jvm.compile_kotlin({"Snippet.kt": readme_code("kotlin")}, classes)
