"""Real models, from their ids to a Kotlin program outside the checkout, and to the runtimes' builds for ARM."""

import os
import shutil
import subprocess
from pathlib import Path

import heads
import jvm
import language_models
import numpy as np
import photographs
import pytest
from PIL import Image
from projects import ROOT, Project

import edgekiln.host
from edgekiln.host.release.manifest import Manifest
from edgekiln.host.replay import record, replay
from edgekiln.host.vectors import Input, Vectors

pytestmark = pytest.mark.real
MINILM, ANDROID = "sentence-transformers/all-MiniLM-L6-v2", "results/release/android"
_PROGRAM = "fun main(arguments: Array<String>) = println(edgekiln.Release.open(java.io.File(arguments[0])).selfTest())"


def from_id(model, target, recipe, *arguments):
    Project(".").edgekiln("init", "app", "--model", model, "--target", target, "--no-int8", *arguments)
    project = Project(Path("app").absolute())
    ((name, release),) = project.settings()["releases"].items()
    project.set(f"releases.{name}.graphs", dict.fromkeys(release["graphs"], recipe))
    project.release = project / f"results/release/{name}"
    return project


@pytest.mark.parametrize(
    ("model", "recipe"),
    [
        (MINILM, "int8"),
        ("cross-encoder/ms-marco-MiniLM-L6-v2", "fp32"),
        ("dslim/bert-base-NER", "fp32"),
        ("FacebookAI/xlm-roberta-base", "fp32"),
        ("microsoft/resnet-50", "fp32"),
    ],
)
def test_a_kotlin_program_gets_the_hosts_ids_and_answers(model, recipe):
    takes_pictures = "resnet" in model
    project = from_id(model, "onnx", recipe, *["--samples", photographs.of_nature("photos")] * takes_pictures)
    project.set("releases.android.clients", ["kotlin"])
    project.snakemake()
    folder = shutil.copytree(project.release, Path("copy"))
    host, (graph,) = edgekiln.host.load(folder), Manifest.of(folder).graphs
    golden = folder / "golden" / graph
    if takes_pictures:
        inputs = {path.name: Input(file=f"{path.stem}.png") for path in Path("photos").iterdir()}
        for name, given in inputs.items():
            Image.open(f"photos/{name}").rotate(90, expand=True).save(golden / given.file)
    else:
        texts = heads.varied_texts(1000)
        pairs = texts[::-1] if host.settings.pairs else [None] * 1000
        inputs = {str(n): Input(text=text, pair=pair) for n, (text, pair) in enumerate(zip(texts, pairs, strict=True))}
    # Java's onnxruntime is another version, and in int8 a sum's last bit can move a value by a whole step.
    vectors = Vectors(graphs={graph: record(host, inputs, golden, 0.05 if recipe == "int8" else 1e-4)})
    assert sum(each.is_refused for each in vectors.graphs[graph].vectors) < 10
    heads.resealed(lambda _: vectors.save(folder / "vectors.json"), folder)
    assert jvm.run(jvm.compile_kotlin({"Main.kt": _PROGRAM}), "MainKt", folder).strip() == str(len(inputs))


ARM = ROOT / ".arm"
CPUS = {"Cortex-A53": "cortex-a53", "Cortex-A76": "cortex-a76", "SME": "max"}
_TYPES = {
    "onnx": {"float32": 1, "int32": 6, "int64": 7, "bool": 9},
    "executorch": {"float32": 6, "int32": 3, "int64": 4, "bool": 11},
}


def on_arm(runner, target, cpu):
    """Has a runner's calls go to its runtime's aarch64 build under qemu. Gives that process, and each call's error."""
    if not (ARM / "executorch").exists():
        subprocess.run([ROOT / "tests/real/arm/setup.sh", ARM], check=True)
    command = [
        ARM / "qemu/bin/qemu-execve-aarch64",
        "-L",
        "/usr/aarch64-linux-gnu",
        "-cpu",
        cpu,
        ARM / target,
        runner.path,
    ]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = subprocess.Popen(command, **pipes, env=os.environ | {"ORT_DISABLE_TELEMETRY": "1"})
    here, errors = runner.run, []

    def run(function, inputs):
        process.stdin.write(f"{function} {len(inputs)}\n".encode())
        for name in runner.functions[function].inputs:
            x = inputs[name]
            words = (name, _TYPES[target][x.dtype.name], x.ndim, *x.shape, x.nbytes)
            process.stdin.write(f"{' '.join(map(str, words))}\n".encode() + x.tobytes())
        process.stdin.flush()
        outputs, native = {}, here(function, inputs)
        for name, like in native.items():
            content = process.stdout.read(int(process.stdout.readline()))
            outputs[name] = np.frombuffer(content, like.dtype).reshape(like.shape)
        first = next(iter(native))
        errors.append(np.linalg.norm(outputs[first] - native[first]) / np.linalg.norm(native[first]))
        return outputs

    runner.run = run
    return process, errors


@pytest.mark.parametrize("target", ["onnx", "executorch"])
@pytest.mark.parametrize("recipe", ["int8", "int4"])
def test_the_vectors_hold_on_arm(tmp_path, target, recipe):
    if recipe == "int8":
        project = from_id(MINILM, target, recipe)
        project.snakemake()
        folder = project.release
    else:
        project = language_models.project(tmp_path, language_models.model())
        assert project.ship(target, "decoder", recipe, gates=language_models.GATES)["reasons"] == []
        folder = project / "results/release/app"
    ((graph, vectors),) = Vectors.of(folder).graphs.items()
    for name, cpu in CPUS.items():
        host = edgekiln.host.load(folder)
        process, errors = on_arm(host.runner, target, cpu)
        with process:
            assert list(replay(host, vectors, folder / "golden" / graph)) == []
        print(f"{target} {recipe} as {name}: {len(errors)} calls, at most {max(errors):.2g} from this CPU's")
