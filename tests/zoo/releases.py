"""Releases one of the zoo's models as a user would, and holds the release against the stock model."""

import shutil
from dataclasses import replace

import generators
import numpy as np
import tiny
import torch
from projects import APP, ROOT, Project
from torch.utils import _pytree

import edgekiln.host
from edgekiln.errors import KilnError
from zoo import catalogue, whole_pictures
from zoo.outcomes import TOLERANCES, Outcome

RECIPES = {"coreml": "fp16", "onnx": "fp32", "executorch": "fp32"}
TEXT = tiny.texts(9, [11])[0]
_TASK = """
import sys

from edgekiln.tasks.own_model import Input, OwnModel

# An import would make all of the tests and timm the project's code, which each job then reads for its key.
MODULES = sys.modules["zoo.catalogue"].MODULES


class Mine(OwnModel):
    inputs = dict(x=Input("batch", *{shape}))

    def build(self):
        return MODULES[{name!r}]()
"""


def prepare(name, folder):
    """Gives the project and the stock model."""
    if name in whole_pictures.NAMES:
        return whole_pictures.prepare(name, folder)
    if name not in catalogue.MODULES:
        model = catalogue.language_model(name)
        make = Project.tiny if name in catalogue.ENCODERS else generators.causal_project
        project = (generators.seq2seq_project if name in catalogue.TRANSLATORS else make)(folder, model)
        project.set("releases", {})
        return project, type(model).from_pretrained(project / "source")
    project, model, shape = Project(folder), catalogue.module(name), catalogue.shape_of(name)
    project.write("model.py", _TASK.format(name=name, shape=shape))
    shutil.copy(ROOT / "examples/starter/config.yaml", folder)
    (project / "checkpoints").mkdir()
    torch.save(model.state_dict(), project / "checkpoints/step_1.pt")
    for seed, part in enumerate(("calibration", "evaluation")):
        (project / "data" / part).mkdir(parents=True)
        for index, sample in enumerate(np.random.default_rng(seed).normal(size=(4, *shape))):
            np.save(project / f"data/{part}/{index}.npy", sample.astype(np.float32))
    project.set("graphs.net.buckets", [1])
    project.set("releases", {})
    return project, model


def release(name, project, model, target, recipe=None):
    """Where the gate fails fp16, a user would go on to fp32."""
    recipe = recipe or RECIPES[target]
    graphs = list(project.settings()["graphs"])
    if graphs[0].startswith("encoder"):  # ExecuTorch takes as long again for each further bucket.
        project.set(f"graphs.{graphs[0]}.buckets", [16] if target == "executorch" else [8, 16])
    project.set("releases.app", {"target": target, "graphs": dict.fromkeys(graphs, recipe)})
    try:
        project.build(APP)
    except KilnError as error:
        print(project.said)
        if "the gate failed" not in str(error):
            return Outcome("refused", str(error))
        why = project.json("results/parity/app.json")["reasons"][0].partition(": ")[2]
        if recipe == "fp16" and (wider := release(name, project, model, target, "fp32")).verdict != "refused":
            return replace(wider, reason=wider.reason or f"only in fp32, as the gate fails fp16: {why}")
        return Outcome("refused", f"the gate fails it: {why}")
    host = edgekiln.host.load(project / APP)
    is_picture = name in whole_pictures.NAMES
    error = whole_pictures.error(name, project, model, host) if is_picture else _error(name, model, host)
    if not error < TOLERANCES[recipe]:
        return Outcome("wrong", f"its relative error is {error:.2g}")
    return Outcome("right", plain=_why_plain(project) if target == "coreml" else "")


def first_tensor(output):
    return _pytree.tree_leaves(output if isinstance(output, torch.Tensor | tuple | dict) else vars(output))[0]


@torch.no_grad()
def _error(name, model, host):
    """On an input that neither calibration nor the gate has seen."""
    if name in catalogue.MODULES:
        x = torch.randn(1, *catalogue.shape_of(name), generator=torch.Generator().manual_seed(5))
        return tiny.rel_l2(host.run(x.numpy())["output"], first_tensor(model(x)))
    if name in catalogue.ENCODERS:
        return tiny.rel_l2(host.encode(TEXT), tiny.output(model, TEXT))
    prompt, forced = tiny.tokenizer()(TEXT)["input_ids"], [7, 30, 12, 9, 41]
    if name in catalogue.DECODERS:
        logits = model(torch.tensor([prompt + forced[:-1]])).logits[0, len(prompt) - 1 :]
    else:
        start = model.config.decoder_start_token_id
        logits = model(torch.tensor([prompt]), decoder_input_ids=torch.tensor([[start, *forced[:-1]]])).logits[0]
    return tiny.rel_l2(np.stack(host.decode(prompt, 0, forced).scores), logits)


def _why_plain(project):
    remarks = [
        each for graph in project.json("results/parity/app.json")["graphs"].values() for each in graph["remarks"]
    ]
    return next((remark.partition("because ")[2] for remark in remarks if "plain converter" in remark), "")
