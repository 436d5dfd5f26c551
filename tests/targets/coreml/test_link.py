"""The linked package against coremltools' own convert and save_multifunction."""

import hashlib
import tempfile
from pathlib import Path

import coremltools as ct
import numpy as np
import pytest
import tiny
import torch
from coremltools.converters.mil.frontend.milproto.load import load
from projects import CALIBRATION, PACKAGE, PARITY, WEIGHTS, Project, contents

from edgekiln.calibration.decisions import Calibration
from edgekiln.calibration.norms import norm_scalars
from edgekiln.errors import KilnError
from edgekiln.graphs.binding import Constants
from edgekiln.graphs.graph import Graph
from edgekiln.targets.coreml.build import convert
from edgekiln.targets.coreml.build.lowering import Lowering
from edgekiln.targets.coreml.program import BLOBS
from edgekiln.weights.tensor_file import Weights


def normalised(path):
    """Each function as coremltools loads it, with every name replaced by a hash of what it stands for."""
    model = ct.models.MLModel(str(path), skip_model_load=True)
    spec, functions = model.get_spec(), {}
    for name, function in load(spec, spec.specificationVersion, model.weights_dir).functions.items():
        meaning = {var: f"{var.name}{var.shape}{var.dtype}" for var in function.inputs.values()}
        for op in function.operations:
            given = {
                key: [meaning[v] for v in (var if isinstance(var, tuple | list) else [var])]
                for key, var in op.inputs.items()
            }
            what = np.asarray(op.outputs[0].val).tobytes() if op.op_type == "const" else sorted(given.items())
            for index, var in enumerate(op.outputs):
                meaning[var] = hashlib.md5(repr((op.op_type, what, index, var.shape, var.dtype)).encode()).hexdigest()
        # A set: the converter also merges two ops whose constants happen to be equal at one length.
        ops = {(op.op_type, meaning[op.outputs[0]]) for op in function.operations}
        functions[name] = (ops, {var.name: meaning[var] for var in function.outputs})
    return (
        functions,
        list(spec.description.functions),
        spec.description.defaultFunctionName,
        spec.specificationVersion,
    )


def by_coremltools(project, buckets, recipe, monkeypatch):
    """The same graphs and values, through the unpatched converter and save_multifunction."""
    monkeypatch.setattr(convert, "fewer_checks", torch.no_grad)
    lowering = Lowering(recipe, recipe == "fp16", "iOS18")
    decisions = Calibration.load(project / CALIBRATION).decisions if lowering.scale_norms else {}
    functions = ct.utils.MultiFunctionDescriptor()
    for length in buckets:
        graph = Graph.load(project / f"results/graphs/encoder_static/L{length}.graph")
        lowered = lowering.apply(graph, decisions)
        values = Constants(lowered, Weights(project / WEIGHTS), norm_scalars(graph, decisions))
        convert.convert(lowered, values, lowering).save(f"{length}.mlpackage")
        functions.add_function(f"{length}.mlpackage", "main", f"L{length}")
    functions.default_function_name = f"L{buckets[0]}"
    ct.utils.save_multifunction(functions, "theirs.mlpackage")
    return Path("theirs.mlpackage")


def route(package):
    return ct.utils.load_spec(package).description.metadata.userDefined["edgekiln.route"]


@pytest.mark.parametrize(
    ("model", "buckets", "recipe", "embedding"),
    [
        (
            tiny.overflowing_model,
            [4, 16],
            "fp16",
            "host",
        ),  # No band at 4; norms with a scale of 1, of more, and per token.
        (
            lambda: tiny.model("bert"),
            [16, 32],
            "fp16",
            "host",
        ),  # The head size and the width are bucket lengths.
        (lambda: tiny.model("roberta"), [8, 20], "fp32", "graph"),
        (
            lambda: tiny.model("distilbert", dim=46),
            [8, 23],
            "fp16",
            "graph",
        ),  # Its head size is the first marker.
        (lambda: tiny.model("mpnet"), [8, 16], "fp16", "host"),  # Its position bias is derived from weights.
    ],
)
def test_linking_gives_what_the_converter_gives(tmp_path, monkeypatch, model, buckets, recipe, embedding):
    monkeypatch.setattr(
        "edgekiln.targets.coreml.build.headroom.with_headroom", lambda function, _: function
    )  # Later steps.
    monkeypatch.setattr("edgekiln.targets.coreml.build.hardening.hardened", lambda function: function)
    project, package = Project.tiny(tmp_path, model()), PACKAGE.replace("fp16", recipe)
    project.set("graphs.encoder_static", {"model": "tiny", "buckets": buckets, "embedding": embedding})
    project.build(package)
    assert route(package) == "link"
    theirs = by_coremltools(project, buckets, recipe, monkeypatch)
    assert normalised(package) == normalised(theirs)
    assert (Path(package) / BLOBS).stat().st_size <= (theirs / BLOBS).stat().st_size


def test_the_setting_forces_the_plain_route_to_the_same_program(project):
    project.build(PACKAGE)
    linked = normalised(PACKAGE)
    project.set("graphs.encoder_static.coreml.route", "plain")
    assert project.build(PACKAGE) == {PACKAGE}
    assert (route(PACKAGE), normalised(PACKAGE)) == ("plain", linked)


CONVOLVED = "x = self.conv((x * mask[..., None]).mT)\n"


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (
            "return self.fc(x).relu() * (x.shape[1] ** 0.5) / (x.shape[1] ** 0.5)",
            "differs in more than its dimensions",
        ),
        ("return self.fc(x) if x.shape[1] > 8 else self.fc(x).clamp(-50, 50)", "another structure"),
    ],
)
def test_what_cannot_be_proven_takes_the_plain_route_and_says_so(project, monkeypatch, body, reason):
    project.use_own_encoder(body)
    project.set("graphs.encoder_static.coreml.vendor_rounding", False)
    project.build()
    assert reason in project.said
    assert (route(PACKAGE), project.json(PARITY)["verdict"]) == ("plain", "pass")
    assert normalised(PACKAGE) == normalised(by_coremltools(project, [8, 16], "fp16", monkeypatch))


def test_weights_that_the_converter_would_fold_are_linked(project):
    project.use_own_encoder(CONVOLVED + "return (x * self.batch_norm.weight[:, None]).mT")
    project.build()
    assert (route(PACKAGE), project.json(PARITY)["verdict"]) == ("link", "pass")


def test_a_derived_dimension_is_linked(project, monkeypatch):
    project.use_own_encoder(
        "longer = torch.cat([self.table.weight[:2].expand(len(x), -1, -1), x], 1)\n"
        "return self.fc(longer.tanh())[:, 2:] * mask[..., None]"
    )
    project.set("graphs.encoder_static.coreml.vendor_rounding", False)
    project.build(PACKAGE)
    assert route(PACKAGE) == "link"
    assert normalised(PACKAGE) == normalised(by_coremltools(project, [8, 16], "fp16", monkeypatch))


def test_a_checkpoint_that_moves_the_scales_traces_and_converts_nothing(project):
    project.train(1)
    project.set("models.tiny.checkpoints", "checkpoints/*.pt")
    project.build(PACKAGE)
    before = project.json(CALIBRATION)["decisions"]
    project.train(2, gain=1)
    assert project.build(PACKAGE) == {WEIGHTS, CALIBRATION, PACKAGE}
    assert project.json(CALIBRATION)["decisions"] != before
    project.build()


def test_buckets_share_one_copy_of_the_weights(tmp_path):
    project, sizes = Project.tiny(tmp_path, tiny.model("bert", hidden_size=256, intermediate_size=1024)), []
    for buckets in ([16], [4, 8, 16]):
        project.set("graphs.encoder_static.buckets", buckets)
        project.build(PACKAGE)
        sizes.append(len(contents(Path(PACKAGE) / BLOBS)))
    assert sizes[0] < sizes[1] < 1.02 * sizes[0]


@pytest.mark.parametrize("chosen", ["link", "plain"])
def test_a_weight_beyond_fp16_is_refused_by_name(tmp_path, chosen):
    model = tiny.model()
    model.layers[1].mlp.Wi.weight.data[0, 0] = 1e5
    model.layers[1].mlp_norm.weight.data[0] = 0  # Or calibration would see it, and keep the layer in fp32.
    project = Project.tiny(tmp_path, model)
    project.set("graphs.encoder_static.coreml.route", chosen)
    with pytest.raises(KilnError, match=r"layers\.1\.mlp\.Wi\.weight reaches 100000, .* fp32 recipe"):
        project.build(PACKAGE)


def test_an_op_that_coremltools_lacks_is_refused_with_its_module(project):
    project.use_own_encoder("self.fc.forward = torch.lgamma; return self.fc(x)")
    with pytest.raises(KilnError, match="cannot convert op lgamma in module fc"):
        project.build(PACKAGE)


def test_the_package_has_the_public_interface(project):
    project.set("graphs.encoder_static.coreml.minimum_os", "iOS26")
    project.build(PACKAGE)
    spec = ct.utils.load_spec(PACKAGE)
    function = spec.description.functions[1]
    shapes = {f.name: list(f.type.multiArrayType.shape) for f in (*function.input, *function.output)}
    assert (function.name, shapes) == (
        "L16",
        {"x": [1, 16, 32], "kmask": [1, 1, 1, 16], "hidden": [1, 16, 32]},
    )
    assert spec.specificationVersion == ct.target.iOS26
    assert "L8, L16" in spec.description.metadata.shortDescription
    assert "model.safetensors" in spec.description.metadata.userDefined["edgekiln.weights"]


def test_the_converter_leaves_nothing_in_the_temporary_folder(project, tmp_path_factory, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(folder := tmp_path_factory.mktemp("temporary")))
    project.set("graphs.encoder_static.coreml", {"route": "plain"})
    project.build("results/coreml/encoder_static_fp16.mlpackage")
    assert not list(folder.rglob("*.mlpackage"))
