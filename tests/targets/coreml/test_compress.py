"""Compressed packages, against coremltools' own reading and writing of them."""

from pathlib import Path

import coremltools as ct
import coremltools.optimize.coreml as optimize
import numpy as np
import owned
import pytest
import tiny
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.frontend.milproto.load import load
from projects import APP, Project, contents

import edgekiln.host
from edgekiln.targets.coreml.executor import Executor
from edgekiln.targets.coreml.program import BLOBS, SPEC, block_of, parse


def operations(package, function):
    return block_of(parse(Path(package) / SPEC).mlProgram.functions[function]).operations


@pytest.mark.parametrize(("recipe", "bits", "error"), [("int8", 8, 0.01), ("lut6", 6, 0.04), ("lut4", 4, 0.15)])
def test_coremltools_unpacks_the_models_weights_and_the_buckets_share_them(built, recipe, bits, error):
    built.set("graphs.encoder_static.quantization", "plain")
    built.set("graphs.encoder_static.coreml.vendor_rounding", False)  # So that the fp16 package has linear layers too.
    built.build("results/coreml/encoder_static_fp16.mlpackage")
    package = Path(f"results/coreml/encoder_static_{recipe}.mlpackage")
    assert not [output for output in built.build(package) if "programs" in output]
    spec = parse(package / SPEC)
    program = load(spec, spec.specificationVersion, str(package / BLOBS.parent))
    fp16 = Path("results/coreml/encoder_static_fp16.mlpackage")
    exact = load(parse(fp16 / SPEC), spec.specificationVersion, str(fp16 / BLOBS.parent))
    pairs = list(zip(*(each.functions["L8"].find_ops(op_type="linear") for each in (program, exact)), strict=True))
    for ours, theirs in pairs:
        unpacked = ours.weight.op.materialized_val_inference()
        assert 0 < tiny.rel_l2(unpacked.astype(float), theirs.weight.val.astype(float)) < error

    def offsets(function):
        given = (a for op in operations(package, function) if "constexpr" in op.type for a in op.inputs.values())
        return {each.arguments[0].value.blobFileValue.offset for each in given}

    assert offsets("L8") == offsets("L16")
    saved = len(contents(fp16 / BLOBS)) - len(contents(package / BLOBS))
    assert saved > 0.8 * sum(theirs.weight.val.size for _, theirs in pairs) * (16 - bits) / 8


@pytest.mark.parametrize(
    ("compress", "config"),
    [
        (optimize.linear_quantize_weights, optimize.OpLinearQuantizerConfig(granularity="per_block", block_size=16)),
        (optimize.linear_quantize_weights, optimize.OpLinearQuantizerConfig("linear", granularity="per_block")),
        (optimize.palettize_weights, optimize.OpPalettizerConfig("uniform", 6, enable_per_channel_scale=True)),
        (optimize.palettize_weights, optimize.OpPalettizerConfig("uniform", 4, granularity="per_grouped_channel")),
    ],
)
def test_the_executor_reads_what_coremltools_compresses(compress, config):
    weight = np.random.default_rng(0).normal(size=(64, 64)).astype(np.float32)
    program = mb.program([mb.TensorSpec((64, 64))], opset_version=ct.target.iOS18)(
        lambda x: mb.linear(x=x, weight=weight, name="y")
    )
    model = ct.convert(program, minimum_deployment_target=ct.target.iOS18, skip_model_load=True)
    packed = compress(model, optimize.OptimizationConfig(config))
    packed.save("packed.mlpackage")
    optimize.decompress_weights(packed).save("unpacked.mlpackage")
    assert any("constexpr" in op.type for op in operations("packed.mlpackage", "main"))
    ours, theirs = (
        Executor(Path(f"{name}.mlpackage")).run("main", {"x": np.eye(64)})["y"] for name in ("packed", "unpacked")
    )
    assert tiny.rel_l2(ours, theirs) < 1e-3


def test_a_search_raises_the_bits_of_some_layers(tmp_path):
    project = Project.tiny(tmp_path, tiny.model(num_hidden_layers=1))
    project.set("graphs.encoder_static.embedding", "graph")
    report = project.ship("coreml", "encoder_static", "lut4")
    assert report["verdict"] == "pass"
    assert report["graphs"]["encoder_static"]["treatments"]["lut6"] > 0.3
    text = tiny.texts(7)[3]
    assert tiny.rel_l2(edgekiln.host.load(APP).encode(text), tiny.output(tiny.model(num_hidden_layers=1), text)) < 0.05
    gather = next(op for op in operations("results/coreml/encoder_static_lut4.mlpackage", "L8") if op.type == "gather")
    assert gather.inputs["x"].arguments[0].name == f"{gather.outputs[0].name}_x"


def test_a_convolution_with_a_folded_batch_norm_is_compressed_on_the_plain_route(project):
    project.use_own_encoder("return self.fc(self.batch_norm(self.conv((x * mask[..., None]).mT)).mT)")
    project.set("graphs.encoder_static.buckets", [16])
    assert project.ship("coreml", "encoder_static", "int8")["verdict"] == "pass"
    found = [op.type for op in operations("results/coreml/encoder_static_int8.mlpackage", "L16")]
    assert found.count("constexpr_blockwise_shift_scale") == 2
    assert "batch_norm" not in found


def test_a_layer_that_stays_in_fp32_is_not_counted_as_quantized(tmp_path):
    project = owned.project(tmp_path)
    project.set("graphs.net", {"model": "mine", "buckets": [16], "quantization": "plain"})
    project.set("graphs.net.coreml.fp32_modules", ["head"])
    assert project.ship("coreml", "net", "int8")["graphs"]["net"]["treatments"]["float"] == pytest.approx(0.27, 0.05)
