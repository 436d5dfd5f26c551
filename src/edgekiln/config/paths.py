"""Spells the paths of results that code must name. The rules under rules/ say which job writes each."""

NAME = r"[A-Za-z0-9][A-Za-z0-9_-]*"
# A decoder is measured with its encoder, as {decoder}_{recipe}+{encoder} in the place of a graph's name.
MEASURED = rf"{NAME}(?:\+{NAME})?"

# After a causal model's graph, for the forms of it that a runtime and int4 are built from. Both look tokens up.
WITH_IDS, IN_BANDS = "--ids", "--int4"

SOURCE = "results/sources/{model}"
LAYOUT = "results/layouts/{model}.json"
BACKBONE = "results/backbones/{backbone}/model.safetensors"
WEIGHTS = "results/weights/{model}/model.safetensors"
PROVENANCE = "results/weights/{model}/provenance.json"
DERIVED = "results/derived/{model}.safetensors"
CALIBRATION = "results/calibration/{model}.json"
SENSITIVITY = "results/sensitivity/{model}.json"
DECISIONS = "results/quantization/{target}/{graph}_{recipe}.json"
ROUNDING = "results/int4/{graph}.json"
CODES = "results/int4/{graph}.safetensors"
GRAPH = "results/graphs/{graph}/L{length}.graph"
TEMPLATE_GRAPH = "results/graphs/{graph}/marker.graph"
DYNAMIC_GRAPH = "results/graphs/{graph}/dynamic.pt2"
FUSED_GRAPH = "results/graphs/{graph}/fused.pt2"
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
