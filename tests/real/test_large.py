"""A model of over 2 GB, which is more than one protobuf or flatbuffer can hold."""

import shutil

import pytest
import tiny
from projects import APP, Project

import edgekiln.host

pytestmark = pytest.mark.real

TARGETS = ("onnx", "coreml", "executorch")


def costs(folder, layers):
    """Gives each target's seconds and peak MB, and the weights' MB."""
    model = tiny.model("bert", hidden_size=4096, intermediate_size=24576, num_hidden_layers=layers)
    for weight in (each for each in model.parameters() if each.ndim == 2 and each.shape[0] >= 4096):
        weight.data *= 0.02 / weight.data.std()
    project, text, found = Project.tiny(folder, model), tiny.texts(9, [11])[0], {}
    expected, size = tiny.output(model, text), sum(each.nbytes for each in model.parameters()) / 1e6
    del model
    project.write("data/evaluation.txt", "\n".join(tiny.texts(2, [5, 12])))
    project.set("graphs.encoder_static.buckets", [16])
    for target in TARGETS:
        project.set("releases", {target: {"target": target, "graphs": {"encoder_static": "fp32"}}})
        before, release = len(project.jobs()), APP.replace("app", target)
        project.snakemake(release)
        jobs = project.jobs()[before:]
        found[target] = sum(job["seconds"] for job in jobs), max(job["peak_mb"] or 0 for job in jobs)
        assert tiny.rel_l2(edgekiln.host.load(project / release).encode(text), expected) < 1e-4
        if target == "onnx" and layers > 1:
            assert list((project / release).glob("*.onnx.data"))
        for copies in (release, f"results/{target}", ".dvc/cache"):  # Or all of them would take 40 GB.
            shutil.rmtree(project / copies, ignore_errors=True)
    shutil.rmtree(folder / "results")
    print(f"{size:.0f} MB:", found)
    return found, size


def test_it_passes_on_each_target_in_memory_that_grows_no_faster_than_its_weights(tmp_path):
    (half, small), (whole, large) = (costs(tmp_path / str(layers), layers) for layers in (1, 2))
    assert large > 2**31 / 1e6
    for target in TARGETS:
        assert whole[target][1] / half[target][1] <= 1.05 * large / small
