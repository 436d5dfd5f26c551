"""Measures what an image classifier's answers would lose if ONNX's Resize took the place of Pillow's.

The client libraries give Pillow's very pixels, which their test vectors check. Usage: resizing.py RELEASE PICTURE...
"""

import sys

import numpy as np
import onnxruntime
from onnx import TensorProto, helper
from PIL import Image

import edgekiln.host
from edgekiln.host.images import read_image


def resized_in_a_graph(image: Image.Image, size: tuple[int, int], resample: int) -> Image.Image:
    mode = {"mode": "cubic", "cubic_coeff_a": -0.5} if resample == Image.Resampling.BICUBIC else {"mode": "linear"}
    node = helper.make_node("Resize", ["x", "", "", "sizes"], ["y"], antialias=1, exclude_outside=1, **mode)
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in "xy")
    sizes = helper.make_tensor("sizes", TensorProto.INT64, [4], [1, 3, size[1], size[0]])
    graph = helper.make_graph([node], "resize", [x], [y], [sizes])
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 18)])
    given = np.asarray(image, np.float32).transpose(2, 0, 1)[None]
    (found,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": given})
    return Image.fromarray(found[0].transpose(1, 2, 0).round().clip(0, 255).astype(np.uint8))


def main() -> None:
    host, errors = edgekiln.host.load(sys.argv[1]), []
    for image in map(read_image, sys.argv[2:]):
        side, resample = host.settings.resize, host.settings.resample
        size = tuple(int(side * each / min(image.size)) for each in image.size) if isinstance(side, int) else side[::-1]
        ours, theirs = resized_in_a_graph(image, size, resample), image.resize(size, resample)
        pixels = np.abs(np.asarray(ours, int) - np.asarray(theirs, int))
        logits = [host.encode(each) for each in (ours, theirs)]
        errors.append((pixels.mean(), pixels.max(), np.linalg.norm(logits[0] - logits[1]) / np.linalg.norm(logits[1])))
    mean, largest = np.mean(errors, 0), np.max(errors, 0)
    print(f"Pixels are off by {mean[0]:.2f} of 255 on average, and at most {largest[1]:.0f}.")
    print(f"The logits' relative error is {mean[2]:.2g} on average, and at most {largest[2]:.2g}.")


if __name__ == "__main__":
    main()
