"""Registers TorchScript as a target. Snakemake imports this on every run, so it imports no torch."""

from pathlib import Path

from edgekiln.targets.target import Target


class TorchScriptTarget(Target):
    name, recipes, needs_buckets = "torchscript", ("fp32",), True
    artifact = "results/torchscript/{graph}_{recipe}"
    rules = Path(__file__).with_name("rules.smk")
    runner = "edgekiln_extra.run:TorchScriptRunner"
