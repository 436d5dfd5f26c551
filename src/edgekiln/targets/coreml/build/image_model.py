"""Gives a package the form that Xcode and Vision take: one function, an image as input, and a classifier's labels."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from coremltools.proto import FeatureTypes_pb2, MIL_pb2

from edgekiln.errors import KilnError
from edgekiln.targets.coreml.program import SPEC, block_of, name_operation, parse, set_operations, shape_of

FUNCTION = "L1"  # What a host calls the one function.
_LABEL, _SHARES, _PROBABILITIES = "classLabel", "classLabel_probs", "probabilities"


def make_image_model(spec: Any, labels: Sequence[str] | None) -> None:
    """Changes a model whose function `main` takes one tensor of RGB values."""
    function, feature = spec.mlProgram.functions["main"], spec.description.input[0]
    block, (image,) = block_of(function), function.inputs
    height, width = shape_of(image.type)[2:]
    feature.type.imageType.MergeFrom(
        FeatureTypes_pb2.ImageFeatureType(width=width, height=height, colorSpace=FeatureTypes_pb2.ImageFeatureType.RGB)
    )
    operations = list(block.operations)
    if image.type.tensorType.dataType == MIL_pb2.FLOAT16:  # Core ML hands an image over in fp32.
        for argument in (each for op in operations for given in op.inputs.values() for each in given.arguments):
            if argument.name == image.name:
                argument.name = f"{image.name}_to_fp16"
        operations[:0] = _cast(image, "fp16")
        image.type.tensorType.dataType = MIL_pb2.FLOAT32
    if labels:
        shares = next(output for op in operations for output in op.outputs if output.name == _PROBABILITIES)
        widened = _cast(shares, "fp32") if shares.type.tensorType.dataType == MIL_pb2.FLOAT16 else []
        operations += [*widened, _classify(widened[-1].outputs[0].name if widened else shares.name, labels)]
        block.outputs.extend([_LABEL, _SHARES])
        spec.description.output.add(name=_LABEL).type.stringType.SetInParent()
        spec.description.output.add(name=_SHARES).type.dictionaryType.stringKeyType.SetInParent()
        spec.description.predictedFeatureName, spec.description.predictedProbabilitiesName = _LABEL, _SHARES
    set_operations(block, operations)


def is_image_model(spec: Any) -> bool:
    return any(feature.type.HasField("imageType") for feature in spec.description.input)


def read_as_tensors(package: Path) -> Any:
    """Reads a package's model.

    An image model becomes one with a function on tensors, as the rest of the target expects.
    """
    if not is_image_model(spec := parse(package / SPEC)):
        return spec
    function, image = spec.mlProgram.functions[FUNCTION], spec.description.input[0]
    function.CopyFrom(spec.mlProgram.functions.pop("main"))
    block, outputs = block_of(function), [x for x in spec.description.output if x.type.HasField("multiArrayType")]
    if spec.description.predictedFeatureName:
        _check_classify(package, block)
    block.outputs[:] = [output.name for output in outputs]
    set_operations(block, list(block.operations))
    array = spec.description.functions.add(name=FUNCTION, output=outputs).input.add(name=image.name).type.multiArrayType
    array.dataType = FeatureTypes_pb2.ArrayFeatureType.FLOAT32
    array.shape[:] = 1, 3, image.type.imageType.height, image.type.imageType.width
    return spec


def _check_classify(package: Path, block: Any) -> None:
    """It only names the probabilities, which parity judges. So it must read those, and have a name for each."""
    makers, classify = {output.name: op for op in block.operations for output in op.outputs}, block.operations[-1]
    read = classify.inputs["probabilities"].arguments[0].name
    source = read if read == _PROBABILITIES else makers[read].inputs["x"].arguments[0].name
    names = {
        each.SerializeToString() for each in classify.inputs["classes"].arguments[0].value.immediateValue.list.values
    }
    if source != _PROBABILITIES or len(names) != shape_of(makers[source].outputs[0].type)[-1]:
        raise KilnError(f"{package}: its labels do not match its probabilities. Check `labels`.")


def _string(text: str) -> Any:
    value = MIL_pb2.Value()
    value.type.tensorType.dataType = MIL_pb2.STRING
    value.immediateValue.tensor.strings.values.append(text)
    return value


def _cast(value: Any, dtype: str) -> list[Any]:
    name, given = f"{value.name}_to_{dtype}", _string(dtype)
    const = MIL_pb2.Operation(type="const", outputs=[MIL_pb2.NamedValueType(name=f"{name}_dtype", type=given.type)])
    const.attributes["val"].CopyFrom(given)
    cast = MIL_pb2.Operation(type="cast", outputs=[MIL_pb2.NamedValueType(name=name, type=value.type)])
    cast.outputs[0].type.tensorType.dataType = MIL_pb2.FLOAT16 if dtype == "fp16" else MIL_pb2.FLOAT32
    cast.inputs["x"].arguments.add(name=value.name)
    cast.inputs["dtype"].arguments.add(name=f"{name}_dtype")
    for operation in (const, cast):
        name_operation(operation, operation.outputs[0].name)
    return [const, cast]


def _classify(probabilities: str, labels: Sequence[str]) -> Any:
    """The labels become a dictionary's keys, so one that comes twice, as ImageNet's crane does, gets its index."""
    operation, counts = MIL_pb2.Operation(type="classify"), Counter(labels)
    operation.inputs["probabilities"].arguments.add(name=probabilities)
    classes = operation.inputs["classes"].arguments.add().value
    classes.type.listType.type.tensorType.dataType = MIL_pb2.STRING
    classes.type.listType.length.constant.size = len(labels)
    for index, label in enumerate(labels):
        classes.immediateValue.list.values.append(_string(label if counts[label] == 1 else f"{label} ({index})"))
    operation.outputs.add(name=_LABEL).type.tensorType.dataType = MIL_pb2.STRING
    shares = operation.outputs.add(name=_SHARES).type.dictionaryType
    shares.keyType.tensorType.dataType, shares.valueType.tensorType.dataType = MIL_pb2.STRING, MIL_pb2.FLOAT64
    name_operation(operation, "classify_0")
    return operation
