"""A release holds nothing of the user's samples, unless they ask for it."""

from pathlib import Path

import numpy as np
import pytest
import yaml
from every_task import PROJECTS
from projects import APP, contents

from edgekiln.release.verify import verify


def released(project, evaluation):
    """Gives the release's files, apart from those with figures and hashes, which follow the samples."""
    config = yaml.safe_load((project / "config.yaml").read_text())
    project.set(f"models.{next(iter(config['models']))}.evaluation", str(evaluation))
    graphs = dict.fromkeys(config["graphs"], "fp32")
    assert project.ship("onnx", None, None, graphs=graphs, gates=project.gates)["reasons"] == []
    return {
        name: data for name, data in contents(APP).items() if name not in ("parity.json", "manifest.json", "README.md")
    }


def without_the_first(path):
    """Writes the same samples, but for the first, beside them."""
    other = path.with_stem("fewer")
    if path.is_dir():
        other.mkdir()
        for file in sorted(path.iterdir())[1:]:
            (other / file.name).symlink_to(file.absolute())
    elif path.suffix == ".npy":
        np.save(other, np.load(path)[1:])
    else:
        other.write_text("\n".join(path.read_text().splitlines()[:0:-1]))
    return other


@pytest.mark.parametrize("task", PROJECTS)
def test_other_evaluation_samples_give_the_very_release(tmp_path, task):
    project = PROJECTS[task](tmp_path)
    (model,) = yaml.safe_load((project / "config.yaml").read_text())["models"].values()
    samples = Path(model.get("evaluation", "data/evaluation.txt"))
    first = released(project, samples)
    assert any(name.startswith("golden/") for name in first)
    assert released(project, without_the_first(samples)) == first
    assert list(verify(Path(APP)))[-1].endswith("test vectors hold") == (task != "own")


def test_golden_calls_are_the_users_texts_only_on_request(built):
    def golden():
        built.build()
        return contents("results/release/apple/golden")

    own = golden()
    built.write("data/evaluation.txt", "w41 w42 w43\nw44 w45 w46 w47 w48 w49 w40 w39")
    assert golden() == own
    assert not any(b"w41 w42" in content for content in contents("results/release/apple").values())
    built.set("models.tiny.share_samples", True)
    assert golden() != own
