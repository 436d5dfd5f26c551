"""Where results go. The patterns serve both as Snakemake outputs and as format strings."""

NAME = r"[A-Za-z0-9][A-Za-z0-9_-]*"
# A decoder is measured with its encoder, as {decoder}_{recipe}+{encoder} in the place of a graph's name.
MEASURED = rf"{NAME}(?:\+{NAME})?"

SOURCE = "results/sources/{model}"
LAYOUT = "results/layouts/{model}.json"
BACKBONE = "results/backbones/{backbone}/model.safetensors"
BACKBONE_PROVENANCE = "results/backbones/{backbone}/provenance.json"
WEIGHTS = "results/weights/{model}/model.safetensors"
PROVENANCE = "results/weights/{model}/provenance.json"
CALIBRATION = "results/calibration/{model}.json"
SENSITIVITY = "results/sensitivity/{model}.json"
DECISIONS = "results/quantization/{target}/{graph}_{recipe}.json"
GRAPH = "results/graphs/{graph}/L{length}.graph"
MARKER_GRAPH = "results/graphs/{graph}/marker.graph"
DYNAMIC_GRAPH = "results/graphs/{graph}/dynamic.pt2"
COREML_PROGRAM = "results/programs/coreml/{graph}_{recipe}"
COREML = "results/coreml/{graph}_{recipe}.mlpackage"
ONNX_PROGRAM = "results/programs/onnx/{graph}.onnx"
ONNX = "results/onnx/{graph}_{recipe}.onnx"
ONNX_DATA = f"{ONNX}.data"
EXECUTORCH = "results/executorch/{graph}_{recipe}.pte"
HOST = "results/host/{graph}_{recipe}"
DYNAMIC_HOST = "results/host/dynamic/{graph}"
MEASUREMENT = "results/measurements/{target}/{graph}_{recipe}.json"
GOLDEN = "results/golden/{target}/{graph}_{recipe}"
COSTS = "results/costs/{release}.json"
PARITY = "results/parity/{release}.json"
SAMPLES = "results/samples/{release}.jsonl"
RUNNER = "results/runner/edgekiln-runner"
RELEASE = "results/release/{release}"
REPORT = "results/report.html"

VERIFICATION = "verification/{release}.json"  # Written on a Mac, and an input here.

LATENCY = "logs/latency/{release}.json"  # Outside results/, as no two runs give the same.
DECODING_LATENCY = "logs/latency/{target}/{graph}_{recipe}.json"
CALL_TIMES = ".calls.json"  # The suffix of a file beside that one.

ARTIFACTS = {"coreml": COREML, "onnx": ONNX, "executorch": EXECUTORCH}
