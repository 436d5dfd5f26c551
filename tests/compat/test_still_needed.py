"""Each workaround, shown to be needed by the pinned library. One that fails here can be removed."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import choosers
import coremltools as ct
import numpy as np
import pytest
import torch
import yaml
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import Block, Program
from onnxscript.rewriter.rules.common import slice_split_rule
from projects import ROOT
from transformers import AutoProcessor

from edgekiln.compat.transformers import image_text_processor
from edgekiln.pipeline.environment import pins
from edgekiln.targets.coreml import workarounds as coremltools
from edgekiln.targets.executorch.build import workarounds as executorch


def test_the_patched_versions_are_the_pinned_ones():
    assert (pins()["coremltools"], pins()["executorch"]) == (coremltools.VERSION, executorch.VERSION)


@pytest.mark.parametrize(("how", "loaded"), [("import coremltools", "True"), ("import_lightly(torch=False)", "False")])
def test_coremltools_imports_every_framework_it_finds(how, loaded):
    script = f"from edgekiln.targets.coreml.workarounds import *; {how}; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == loaded


@pytest.mark.parametrize(("owner", "check"), [(Program, "validate"), (Block, "_propagate_nonreplaceable_vars")])
def test_coremltools_repeats_its_checks_after_every_pass(owner, check):
    def convert():
        program = mb.program([mb.TensorSpec((1, 2))])(lambda x: mb.linear(x=x, weight=np.ones((2, 2), np.float32)))
        ct.convert(program, skip_model_load=True)

    with mock.patch.object(owner, check, autospec=True) as counted:
        convert()
        assert counted.call_count > 50
        counted.reset_mock()
        with coremltools.fewer_checks():
            convert()
        assert counted.call_count < 5


def test_other_rules_keep_snakemakes_ways_which_would_lose_and_redo_our_results(built):
    with Path("Snakefile").open("a") as file:
        file.write('\nrule mine:\n    input: "in"\n    output: directory("out")\n    shell: "mkdir out; test -s in"\n')
    built.write("in", "x" * 2_000_000)  # Too large for Snakemake's checksums.
    built.snakemake("out")
    assert Path("out/.snakemake_timestamp").exists()
    os.utime("in", (4e9, 4e9))
    assert "Updated input files: in" in built.snakemake("out", "-n").stdout
    built.write("in", "")
    built.snakemake("out", fails=True)
    assert not Path("out").exists()


def test_torch_export_fixes_the_length_of_a_recurrent_layer():
    with pytest.raises(Exception, match="specialized"):
        torch.export.export(torch.nn.GRU(2, 2), (torch.ones(3, 2, 2),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))


def test_the_optimizers_rule_for_two_slices_is_tried_at_every_node():
    exported = torch.onnx.export(torch.nn.Tanh().eval(), (torch.ones(2),), optimize=False, verbose=False)
    with mock.patch.object(slice_split_rule, "match", wraps=slice_split_rule.match) as tried:
        exported.optimize()
    assert tried.called


def test_the_conda_environment_has_the_same_pins():
    listed = yaml.safe_load((ROOT / "envs/edgekiln.yaml").read_text())["dependencies"][-1]["pip"]
    assert set(listed) <= set((ROOT / "envs/requirements.txt").read_text().splitlines())


@pytest.mark.parametrize(
    ("how", "loaded"), [("import transformers.modeling_layers", "True"), ("import_models()", "False")]
)
def test_transformers_imports_torchao_if_it_finds_it(how, loaded):
    script = f"from edgekiln.compat.transformers import *; {how}; print('torchao' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == loaded


def test_qwens_processor_cannot_be_loaded_without_torchvision(tmp_path):
    source = choosers.project(tmp_path, "qwen3_5") / "source"
    with pytest.raises((ImportError, AttributeError, TypeError, ValueError)):
        AutoProcessor.from_pretrained(source)
    assert image_text_processor(source, {}).image_token == "<|image_pad|>"
