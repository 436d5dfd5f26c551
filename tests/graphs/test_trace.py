"""Static graphs against the stock modules they were traced from."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from projects import RELEASE, WEIGHTS, Project

import edgekiln.host
from edgekiln.errors import KilnError
from edgekiln.graphs.graph import Graph
from edgekiln.host.tasks.text_encoder import EncoderHost
from edgekiln.parity.measuring.rewritten import RewrittenRunner
from edgekiln.weights.tensor_file import Weights

GRAPH = "results/graphs/encoder_static/L16.graph"
ENCODERS = [
    "modernbert",
    "bert",
    "roberta",
    "xlm-roberta",
    "distilbert",
    "albert",
    "electra",
    "mpnet",
    "eurobert",
]


def rewritten_host(project):
    for target in (GRAPH, WEIGHTS, "results/host/encoder_static_fp32"):
        project.build(target)
    runner = RewrittenRunner({"L16": Graph.load(Path(GRAPH))}, Weights(Path(WEIGHTS)), "fp32", None)
    return EncoderHost(Path("results/host/encoder_static_fp32"), runner)


@pytest.mark.parametrize("kind", ENCODERS)
def test_one_code_serves_every_encoder_with_floats_only(tmp_path, kind):
    model = tiny.model(kind)
    host = rewritten_host(Project.tiny(tmp_path, model))
    for text in tiny.texts(3):
        assert tiny.rel_l2(host.encode(text), tiny.output(model, text)) < 1e-5
    graph = Graph.load(Path(GRAPH))
    assert [graph.types[name].shape[:2] for name in graph.inputs] == [(1, 16), (1, 1)]
    assert {graph.types[name].dtype for node in graph.body() for name in node.inputs + node.outputs} == {"float32"}
    assert all(np.abs(table).max() <= 1e4 for table in graph.tables.values())


def test_a_graph_holds_no_weights_and_is_the_same_under_any_hash_seed(project):
    project.build(GRAPH)
    tiny.save_source(project / "other", tiny.model(seed=5))
    (project / "other/checkpoint_config.json").write_text("{}")
    script = (
        "from pathlib import Path; from edgekiln.graphs.capture.trace import trace;"
        "from edgekiln.tasks.text_encoder import TextEncoder; task = TextEncoder(Path('other')); m = task.build();"
        "trace(m, lambda n: task.part(m, 'encoder', n), 16, host_lookup=True).save(Path('again'))"
    )
    for seed in ("1", "2"):  # ModernBERT iterates over a set of its layer types.
        subprocess.run([sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": seed}, check=True)
        assert Path("again").read_bytes() == Path(GRAPH).read_bytes()


SCORES = "x = self.norm(x); scores = x @ self.fc(x).mT / 5; lowest = torch.finfo(x.dtype).min\n"
BAND = "far = (torch.arange(x.shape[1])[:, None] - torch.arange(x.shape[1])).abs() > 1\n"
MASKS = {
    "finfo.min": SCORES + "return (scores + (1.0 - mask[:, None].float()) * lowest).softmax(-1) @ x",
    "masked_fill": SCORES + "return scores.masked_fill(mask[:, None] == 0, -torch.inf).softmax(-1) @ x",
    "in place": SCORES + "scores.masked_fill_(mask[:, None] == 0, -1e9); return scores.softmax(-1) @ x",
    "where": SCORES + "return torch.where(mask[:, None].bool(), scores, lowest).softmax(-1) @ x",
    # Padded rows far from any token are masked throughout, twice over.
    "two masks added": SCORES + BAND + "return (scores + far * lowest + (1 - mask[:, None]) * lowest).softmax(-1) @ x",
    "sdpa": "return functional.scaled_dot_product_attention(x, self.fc(x), x, mask[:, None].bool())",
    "torch's own layer": "return self.layer(x, src_key_padding_mask=mask == 0)",
    "masked mean": "x = x * mask[..., None]; return self.fc(x + x.sum(1, keepdim=True) / mask.sum(1)[:, None, None])",
}


@pytest.mark.parametrize("body", MASKS.values(), ids=MASKS)
def test_masks_are_finite_and_right_in_fp16(project, body):
    net = project.use_own_encoder(body)
    project.build()
    host, ids = edgekiln.host.load(RELEASE), [0, 9, 17, 30, 2]
    with torch.no_grad():
        expected = net(torch.tensor([ids]), torch.ones(1, 5, dtype=torch.long))[0]
    assert tiny.rel_l2(host.encode_ids(ids, length=16), expected) < 3e-3


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return x * 2 if self.fc(x).sum() > 0 else x", "reads a tensor's value in Python"),
        ("return x[:, : int(mask.sum())]", "reads a tensor's value in Python"),
        (
            "return x + functional.embedding(ids, self.fc.weight)",
            "op embedding in .* reads the token ids. Set `embedding: graph`",
        ),
        ("return x * (ids != 33).float()[..., None]", "op ne in .* computes with the token ids"),
        ("return x * 2 if (ids == 33).any() else x + 1", "reads a tensor's value in Python"),
        ("return x * (ids % 2)[..., None]", "computes with the token ids"),
        ("return x + x[x > 0].sum()", "op index in .* gives a shape that depends on values"),
    ],
)
def test_what_cannot_be_static_is_refused_with_op_and_module(project, body, message):
    project.use_own_encoder(body)
    with pytest.raises(KilnError, match=f"Net cannot become a static graph: .*{message}"):
        project.build(GRAPH)


@pytest.mark.parametrize(
    ("body", "embedding"),
    [
        ("x = self.fc(x) * (x > 0) * mask.cumsum(1)[..., None].remainder(3); x[:, :1] = 2; return x", "host"),
        ("return self.fc(x) * (ids % 2)[..., None] + functional.embedding(ids // 3, self.fc.weight)", "graph"),
    ],
)
def test_integer_operators_stay_and_are_linked(project, body, embedding):
    project.use_own_encoder(body)
    project.set("graphs.encoder_static.embedding", embedding)
    report = project.ship("coreml", "encoder_static", "fp16")
    assert (report["verdict"], report["graphs"]["encoder_static"]["remarks"]) == ("pass", []), report["reasons"]


def test_a_bucket_beyond_the_position_table_is_refused(tmp_path):
    project = Project.tiny(tmp_path, tiny.model("bert"))
    project.set("graphs.encoder_static.buckets", [96])
    with pytest.raises(KilnError, match="does not run at length 96"):
        project.build("results/graphs/encoder_static/L96.graph")
