"""Defines the functions that the rules wrap their inputs' path patterns in.

A pattern may have fields that are no wildcards of its rule, such as the {model} of a graph. These fill them in.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from edgekiln.buckets import bucket_name
from edgekiln.config.gates import QUANTIZED
from edgekiln.pipeline.project import Project
from edgekiln.store.rules import Wildcards, evaluate

Input = Callable[[Wildcards], Any]


class Patterns:
    project: Project

    def of_model(self, pattern: str) -> Input:
        """Fills in {model} and {backbone}."""
        return lambda wildcards: Path(pattern.format_map(self.project.model(vars(wildcards)).fields | vars(wildcards)))

    def of_artifact(self, pattern: str) -> Input:
        """Fills in the `fields` of the artifact that the job is about, such as its graph's {flavour}."""
        return lambda wildcards: self.project.artifact(vars(wildcards)).path(pattern, **vars(wildcards))

    def of_measurement(self, pattern: str) -> Input:
        """Fills a pattern as `of_artifact` does, and also {plus_encoder}, which is empty unless a graph feeds it."""
        return lambda wildcards: Path(pattern.format_map(self.project.measurement(vars(wildcards)).fields))

    def each_bucket(self, pattern: str) -> Input:
        """Gives a path for each {length}, by its function's name. An artifact of dynamic length has none."""

        def files(wildcards: Wildcards) -> dict[str, Path]:
            artifact = self.project.artifact(vars(wildcards))
            lengths = () if artifact.is_dynamic else map(bucket_name, artifact.graph.lengths)
            return {f"L{length}": artifact.path(pattern, length=length) for length in lengths}

        return files

    def first_bucket(self, pattern: str) -> Input:
        """Gives only the first of those paths, for a job that a further bucket should not reach."""
        return lambda wildcards: next(iter(self.each_bucket(pattern)(wildcards).values()), None)

    def each_graph(self, pattern: str) -> Input:
        """Gives a path for each graph of the release, by the graph's name."""

        def files(wildcards: Wildcards) -> dict[str, Path]:
            graphs = self.project.release(vars(wildcards)).graphs
            return {name: Path(pattern.format_map(each.fields | vars(wildcards))) for name, each in graphs.items()}

        return files

    def if_quantized(self, searched: str | None = None, in_int4: str | None = None) -> Input:
        """Gives one pattern for a recipe that each target searches, the other for int4, and nothing for floats."""

        def file(wildcards: Wildcards) -> Path | None:
            artifact = self.project.artifact(vars(wildcards))
            pattern = in_int4 if artifact.is_int4 else searched if artifact.recipe in QUANTIZED else None
            return artifact.path(pattern) if pattern else None

        return file

    @staticmethod
    def branch(condition: Input, then: Any, otherwise: Any = None) -> Input:
        """Does what Snakemake's function of this name does, for the inputs of a rule with a content key."""
        return lambda wildcards: evaluate(then if condition(wildcards) else otherwise, wildcards)
