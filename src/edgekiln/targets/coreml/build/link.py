"""Builds a package: by linking where that is proven right, and by the plain converter where it is not."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from edgekiln.calibration.decisions import Calibration
from edgekiln.calibration.norms import Decisions, norm_scalars
from edgekiln.errors import KilnError, some
from edgekiln.graphs.binding import Constants
from edgekiln.graphs.capture.lengths import Underivable, length_map
from edgekiln.graphs.graph import Graph
from edgekiln.host.files import ImageFile
from edgekiln.host.release.provenance import Provenance
from edgekiln.targets.coreml.build.lowering import Lowering
from edgekiln.targets.coreml.build.template import BINDINGS, OBSTACLE, PROGRAM, VENDOR_ROUNDING, Bindings
from edgekiln.targets.coreml.workarounds import import_lightly
from edgekiln.weights.precision import narrowed
from edgekiln.weights.quantized.codes import Codes
from edgekiln.weights.quantized.treatments import Decisions as Quantization
from edgekiln.weights.tensor_file import Weights

if TYPE_CHECKING:
    from edgekiln.targets.coreml.build.package import Function

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Contents:
    graphs: Mapping[str, Graph]  # By function name, shortest first.
    weights: Weights
    decisions: Decisions
    lowering: Lowering
    quantization: Quantization | None = None
    enumerated: bool = False  # One function serves all buckets.
    in_fp32: Sequence[str] = ()  # Modules.
    calibration: Calibration | None = None  # Its ranges show which operators need headroom.
    image: ImageFile | None = None  # Set if its input is one.
    codes: Codes | None = None
    is_hardened: bool = False

    def constants(self, function: str, lowered: Graph) -> Constants:
        return Constants(lowered, self.weights, norm_scalars(self.graphs[function], self.decisions))


@dataclass(frozen=True)
class Compiled:
    graph: Graph  # The template that was converted.
    folder: Path


def build_package(path: Path, contents: Contents, compiled: Compiled | None, provenance: Provenance) -> None:
    """Without `compiled`, the plain route is what was asked for."""
    functions, why_plain = None, {}
    if compiled:
        try:
            functions = _linked(contents, compiled)
        except Underivable as obstacle:
            log.warning("%s: taking the plain converter route, because %s.", path.name, obstacle)
            why_plain = {OBSTACLE: str(obstacle)}
    # Only now is it known whether torch is needed, which doubles the cost of this import.
    import_lightly(torch=functions is None)
    from edgekiln.targets.coreml.build.attention import with_raised_attention
    from edgekiln.targets.coreml.build.compress import compressed
    from edgekiln.targets.coreml.build.hardening import hardened
    from edgekiln.targets.coreml.build.headroom import with_headroom
    from edgekiln.targets.coreml.build.package import write_package

    recipe = contents.quantization.recipe if contents.quantization else contents.lowering.precision
    metadata = {
        "edgekiln.format_version": "1",
        "edgekiln.recipe": recipe,
        "edgekiln.route": "link" if functions else "plain",
        **why_plain,
        **({VENDOR_ROUNDING: "1"} if contents.is_hardened else {}),
        "edgekiln.weights": json.dumps(provenance.model_dump(mode="json"), sort_keys=True),
        "com.github.apple.coremltools.version": version("coremltools"),
    }
    origin = provenance.repository or "A PyTorch model"
    holds = "with one function for" if contents.enumerated else "with the functions"
    summary = f"{origin} in {recipe}, {holds} {', '.join(contents.graphs)}."
    functions = functions or _converted(contents)
    if calibration := contents.calibration:
        functions = (with_raised_attention(each, calibration.raised) for each in functions)
        functions = (with_headroom(each, calibration) for each in functions)
    functions = map(hardened, functions) if contents.is_hardened else functions
    if quantization := contents.quantization:
        functions = (
            compressed(function, quantization.layers, contents.weights, contents.codes) for function in functions
        )
    if image := contents.image:
        functions, summary = (_taking(image, function) for function in functions), f"{origin} in {recipe}."
    write_package(path, functions, summary, metadata)


def _taking(image: ImageFile, function: "Function") -> "Function":
    from edgekiln.targets.coreml.build.image_model import make_image_model

    make_image_model(function.spec, None if image.is_regression else image.labels)
    return function


def _linked(contents: Contents, compiled: Compiled) -> Iterator["Function"]:
    """The proof comes first and raises; the functions are made as the writer asks for them."""
    if contents.in_fp32:
        raise Underivable(f"some modules stay in fp32 ({some(contents.in_fp32)})")
    bindings = Bindings.load(compiled.folder / BINDINGS)
    if bindings.obstacle:
        raise Underivable(bindings.obstacle)
    sizes = {name: length_map(compiled.graph, graph) for name, graph in contents.graphs.items()}
    unknown = [number for number in bindings.integers if number not in next(iter(sizes.values()))]
    if unknown and any(old != new for each in sizes.values() for old, new in each.items()):
        raise Underivable(f"the converted program has a dimension ({unknown[0]}) that the traced graph does not")

    def functions() -> Iterator["Function"]:
        from edgekiln.targets.coreml.build.specialise import specialise
        from edgekiln.targets.coreml.program import parse

        template = parse(compiled.folder / PROGRAM)
        for name, graph in contents.graphs.items():
            values = contents.constants(name, contents.lowering.apply(graph))
            yield specialise(name, template, bindings, sizes[name], values)

    return functions()


def _converted(contents: Contents) -> Iterator["Function"]:
    from edgekiln.targets.coreml.build.convert import convert
    from edgekiln.targets.coreml.build.flexible import convert_enumerated

    if contents.enumerated and contents.in_fp32:
        raise KilnError(
            f"config.yaml: {some(contents.in_fp32)} must stay in fp32, which enumerated shapes cannot do. "
            "Remove `coreml.shapes`, or use the fp32 recipe."
        )
    bound = {}
    for name, graph in contents.graphs.items():
        lowered = contents.lowering.apply(graph, contents.decisions)
        values = contents.constants(name, lowered)
        narrow = {value for node in lowered.body() if node.module not in contents.in_fp32 for value in node.inputs}
        for constant in filter(narrow.__contains__, values):  # The converter would quietly keep such an op in fp32.
            narrowed(values[constant], contents.lowering.precision, partial(values.origin, constant))
        bound[name] = lowered, values
    for name in ["main"] if contents.enumerated else bound:
        # Its weights are read from a folder that lives only as long as this variable holds it.
        if contents.enumerated:
            model = convert_enumerated(list(bound.values()), contents.lowering)
        else:
            model = convert(*bound[name], contents.lowering, contents.in_fp32)
        yield _function_of(name, model)


def _function_of(name: str, model: Any) -> "Function":
    from edgekiln.targets.coreml.build.package import Function, Pending
    from edgekiln.targets.coreml.program import BLOBS, Values, block_of, is_blob

    spec, read = model.get_spec(), Values(Path(model.weights_dir) / BLOBS.name)
    consts = (op for op in block_of(spec.mlProgram.functions["main"]).operations if op.type == "const")
    stored = {op.outputs[0].name: op.attributes["val"] for op in consts}
    return Function(name, spec, {op: Pending(partial(read, v)) for op, v in stored.items() if is_blob(v)})
