"""Where results go. The patterns serve both as Snakemake outputs and as format strings."""

NAME = r"[A-Za-z0-9][A-Za-z0-9_-]*"

SOURCE = "results/sources/{model}"
LAYOUT = "results/layouts/{model}.json"
BACKBONE = "results/backbones/{backbone}/model.safetensors"
BACKBONE_PROVENANCE = "results/backbones/{backbone}/provenance.json"
WEIGHTS = "results/weights/{model}/model.safetensors"
PROVENANCE = "results/weights/{model}/provenance.json"
CALIBRATION = "results/calibration/{model}.json"
GRAPH = "results/graphs/{graph}/L{length}.graph"
MARKER_GRAPH = "results/graphs/{graph}/marker.graph"
COREML_PROGRAM = "results/programs/coreml/{graph}_{recipe}"
COREML = "results/coreml/{graph}_{recipe}.mlpackage"
HOST = "results/host/{graph}_{recipe}"
MEASUREMENT = "results/measurements/{target}/{graph}_{recipe}.json"
GOLDEN = "results/golden/{target}/{graph}_{recipe}"
PARITY = "results/parity/{release}.json"
RELEASE = "results/release/{release}"

ARTIFACTS = {"coreml": COREML}
