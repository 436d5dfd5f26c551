"""Programs on the real runtime, against stock transformers and ExecuTorch's unpatched lowering."""

import json
from contextlib import nullcontext
from pathlib import Path

import owned
import pytest
import tiny
import torch
from executorch.runtime import Runtime
from hypothesis import given
from hypothesis import strategies as st
from projects import APP, Project, contents

import edgekiln.host
from edgekiln.errors import KilnError
from edgekiln.release.verify import verify
from edgekiln.store.keys.packages import installed_version
from edgekiln.targets.executorch.build import decompositions as rewrites
from edgekiln.targets.executorch.build import lower
from edgekiln.targets.executorch.build.layers import TwelveBitTable
from edgekiln.weights.quantized.rounding import compress

INT8 = "results/executorch/encoder_static_int8.pte"
SMALL = "return self.fc(self.norm(x)) * mask[..., None]"


def test_int8_buckets_share_their_weights_and_split_outliers_off(tmp_path):
    project = Project.tiny(tmp_path, tiny.spiky_model())
    report = project.ship("executorch", "encoder_static", "int8")
    graph = report["graphs"]["encoder_static"]
    assert report["verdict"] == "pass"
    assert report["executed_by"] == f"ExecuTorch {installed_version('executorch')} (XnnpackBackend)"
    assert graph["baseline"]["metrics"]["rel_l2_max"] < 1e-5
    assert {"smoothed", "rotated"} & graph["treatments"].keys()
    assert graph["needs"]["kernels"] == ["aten::native_layer_norm.out"]
    assert 0.8 < graph["needs"]["delegated_share"] < 1
    assert {"L8", "L16"} < Runtime.get().load_program(Path(INT8)).method_names
    text = tiny.texts(7)[3]
    assert tiny.rel_l2(edgekiln.host.load(APP).encode(text), tiny.output(tiny.spiky_model(), text)) < 0.05
    assert len(list(verify(Path(APP)))) == 4
    weight = tiny.spiky_model().encoder.layer[0].output.dense.weight.detach().numpy().tobytes()
    assert contents("results/executorch/encoder_static_fp32.pte").count(weight) == 1
    assert weight[:64] not in contents(INT8)


def test_a_dynamic_length_with_a_quantized_table(project):
    net = project.use_own_encoder(SMALL)
    project.set("graphs.encoder", {"model": "tiny", "max_length": 40})
    report = project.ship("executorch", "encoder", "int8")
    assert report["verdict"] == "pass"
    assert "channelwise" in report["graphs"]["encoder"]["treatments"]
    host, ids = edgekiln.host.load(APP), list(range(4, 41))
    assert tiny.rel_l2(host.encode_ids(ids), net(torch.tensor([ids]), torch.ones(1, 37))[0].detach()) < 0.05
    with pytest.raises(KilnError, match="takes 1 to 40"):
        host.encode_ids([5] * 41)


def test_another_process_without_our_shortcut_writes_the_same_bytes(project, tmp_path_factory, monkeypatch):
    project.use_own_encoder(
        "x = self.fc(self.norm(x))\nreturn (x @ x.mT * mask[:, None]).softmax(-1) @ torch.cat([x, -x], -1)"
    )
    project.set("graphs.encoder_static.buckets", [8])
    other = project.copy(tmp_path_factory.mktemp("other"))
    other.snakemake(INT8)
    monkeypatch.setattr(lower, "fewer_passes", nullcontext)
    project.build(INT8)
    assert contents(INT8) == contents(other / INT8)


@pytest.mark.parametrize("width", [24, 17])
def test_a_table_of_twelve_bits_is_within_half_a_step(width):
    table, ids = torch.randn(9, width, generator=torch.Generator().manual_seed(0)), torch.tensor([[8, 0, 3]])
    rows = TwelveBitTable(compress(table.numpy(), "int12"))(ids)
    assert ((rows - table[ids]).abs() <= table[ids].abs().amax(-1, keepdim=True) / 4090).all()


@pytest.mark.parametrize(("sizes", "recipe"), [({"buckets": [8, 16]}, "fp32"), ({"max_length": 16}, "int8")])
def test_a_new_checkpoint_is_linked_to_the_bytes_that_lowering_it_gives(project, sizes, recipe):
    def train(seed):
        torch.save(tiny.randomise(net, seed).state_dict(), "own.pt")

    net, program = project.use_own_encoder(SMALL), f"results/executorch/encoder_{recipe}.pte"
    project.set("graphs.encoder", {"model": "tiny", "quantization": "plain"} | sizes)
    train(1)
    project.build(program)
    before = contents(program)
    train(2)
    assert not any("lowered" in name for name in project.build(program))
    assert "lowering with the weights" not in project.said
    linked = contents(program)
    project.set("graphs.encoder.executorch.route", "plain")
    assert project.build(program) == {program}
    assert before != linked == contents(program)


@pytest.mark.parametrize(("treatment", "channels"), [("smoothed", []), ("rotated", [3])])
def test_a_smoothed_layers_offsets_follow_a_new_checkpoint(project, treatment, channels):
    def train(seed):
        net.fc.weight.data = torch.randn(24, 24, generator=torch.Generator().manual_seed(seed))
        torch.save(net.state_dict(), "own.pt")

    net, program = project.use_own_encoder(SMALL), "results/executorch/encoder_int8.pte"
    net.norm.bias.data += 20
    project.set("graphs.encoder", {"model": "tiny", "max_length": 16})
    train(1)
    project.build("results/quantization/executorch/encoder_int8.json")
    decided = project.json("results/quantization/executorch/encoder_int8.json")
    smoothing = project.json("results/sensitivity/tiny.json")["layers"]["fc.weight"]["smoothing"]
    decided["layers"]["fc.weight"] |= {"treatment": treatment, "float_channels": channels, "smoothing": smoothing}
    project.write("pinned.json", json.dumps(decided))
    project.set("graphs.encoder.quantization.pin", "pinned.json")
    project.build(program)
    train(2)
    assert not any("lowered" in name for name in project.build(program))
    assert "lowering with the weights" not in project.said
    assert project.ship("executorch", "encoder", "int8")["metrics"]["rel_l2_max"] < 0.003


def test_weights_that_the_delegate_changes_are_lowered_with_the_program(project):
    project.use_own_encoder("return self.batch_norm(functional.conv_transpose1d(x.mT, self.conv.weight)).mT[:, :-2]")
    project.set("graphs.encoder", {"model": "tiny", "max_length": 16})
    assert project.ship("executorch", "encoder", "fp32")["verdict"] == "pass"
    assert "lowering with the weights, because the delegate computes" in project.said


def test_a_backend_that_cannot_run_here_is_not_run_and_does_not_pass(project):
    project.use_own_encoder(SMALL)
    project.set("graphs.encoder_static", {"model": "tiny", "buckets": [16], "executorch": {"backend": "vulkan"}})
    report = project.ship("executorch", "encoder_static", "fp32")
    assert (report["verdict"], report["executed_by"]) == ("fail", "nothing")
    assert "was not run: this machine's ExecuTorch runtime has no VulkanBackend" in report["reasons"][0]
    with pytest.raises(KilnError, match="int8 needs the xnnpack backend"):
        project.build(INT8)
    project.set("graphs.encoder_static.executorch.backend", "portable")
    report = project.ship("executorch", "encoder_static", "fp32")
    assert (report["verdict"], report["graphs"]["encoder_static"]["needs"]["delegated_share"]) == ("pass", 0)


@given(st.integers(-3, 2), st.integers(1, 4))
def test_each_respelling_equals_its_operator(dim, count):
    x, aten = torch.arange(120.0).reshape(4, 5, 6), torch.ops.aten
    arguments = {
        aten.chunk.default: (count, dim),
        aten.matmul.default: (x.mT,),
        aten.select.int: (dim, -count),
        aten.split.Tensor: (count, dim),
        aten.split_with_sizes.default: ([count - 1, x.shape[dim] - count + 1], dim),
        aten.unbind.int: (dim,),
        aten.unsqueeze.default: (dim,),
    }
    for operator, rewritten in rewrites._WITH_FIXED_SHAPES.items():
        torch.testing.assert_close(rewritten(x, *arguments[operator]), operator(x, *arguments[operator]))


def test_steps_that_xnnpack_gets_wrong_or_cannot_lower(tmp_path):
    body = """
        image = self.conv(self.first(frames).unflatten(-1, (4, 8)).movedim(2, 1))[:, 1:].softmax(-1)
        rows = self.prelu(image.movedim(1, 2).flatten(2) - 0.1)
        return rows + functional.linear(rows, self.head.bias)[..., None]
    """
    project = owned.project(tmp_path, body, modules="self.conv, self.prelu = nn.Conv2d(4, 5, 1), nn.PReLU()")
    assert project.ship("executorch", "net", "fp32")["reasons"] == []
