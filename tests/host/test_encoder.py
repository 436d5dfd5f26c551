import shutil
import subprocess
import sys

import numpy as np
import pytest
import tiny
import torch
from projects import RELEASE, WEIGHTS
from safetensors.torch import load_file

import edgekiln.host
from edgekiln.errors import KilnError


@pytest.mark.parametrize("count", [1, 7, 8, 9, 15, 16])
def test_every_length_and_any_padding_give_the_unpadded_result(built, count):
    host, model, ids = edgekiln.host.load(RELEASE), tiny.model(), list(range(5, 5 + count))
    model.load_state_dict(load_file(WEIGHTS))
    results = [host.encode_ids(ids, padding=junk) for junk in ([], [40] * 16, range(20, 36))]
    assert tiny.rel_l2(results[0], model(torch.tensor([ids]))[0][0].detach()) < 5e-3
    for other in results[1:]:
        np.testing.assert_array_equal(other, results[0])


def test_a_text_beyond_the_largest_bucket_is_an_error(built):
    with pytest.raises(KilnError, match="has 17 tokens, and this release takes 1 to 16"):
        edgekiln.host.load(RELEASE).encode("w1 " * 15)


def test_a_moved_release_runs_without_the_project_or_any_model_code(built, tmp_path):
    shutil.move(built / RELEASE, tmp_path / "else where")
    script = (
        "import sys, edgekiln.host; print(edgekiln.host.load('else where').encode('grüße 日本').shape);"
        "print([name for name in sys.modules if name.startswith(('edgekiln.tasks.task', 'transformers.models.'))])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True) == "(4, 32)\n[]\n"
