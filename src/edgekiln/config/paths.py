"""Spells the paths of results that code outside the rules must name. The rules say which job writes each."""

NAME = r"[A-Za-z0-9][A-Za-z0-9_-]*"

# A causal model's graph has two further flavours, whose results lie under its name with these behind it. Both look
# tokens up themselves. A runtime is built from the first, and int4 from the second, which splits its table into bands.
WITH_IDS, IN_BANDS = "--ids", "--int4"

LAYOUT = "results/layouts/{model}.json"
BACKBONE = "results/backbones/{backbone}/model.safetensors"
WEIGHTS = "results/weights/{model}/model.safetensors"
PROVENANCE = "results/weights/{model}/provenance.json"
CALIBRATION = "results/calibration/{model}.json"
GRAPH = "results/graphs/{graph}{flavour}/L{length}.graph"
HOST = "results/host/{graph}{flavour}_{table_dtype}"
DYNAMIC_HOST = "results/host/dynamic/{graph}"
MEASUREMENT = "results/measurements/{target}/{graph}_{recipe}{plus_encoder}.json"
GOLDEN = "results/golden/{target}/{graph}_{recipe}{plus_encoder}"
FINDINGS = "results/diagnoses/{release}/{graph}.json"
COSTS = "results/costs/{release}.json"
PARITY = "results/parity/{release}.json"
COMPARISON = "results/comparisons/{release}.json"
RELEASE = "results/release/{release}"
REPORT = "results/report.html"
SUMMARY = "results/summary.md"
HISTORY = "history/{release}"  # It is no result: nothing could build it again.
VERIFICATION = "verification/{release}.json"  # Written on a Mac, and an input here.
LATENCY = "logs/latency/{release}.json"  # Outside results/, as no two runs give the same.
DECODING_LATENCY = "logs/latency/{target}/{graph}_{recipe}{plus_encoder}.json"
CALL_TIMES = ".calls.json"  # The suffix of a file beside that one.
