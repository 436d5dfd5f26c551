# Builds what config.yaml describes. The rules come with the edgekiln package.

from edgekiln.pipeline.workflow import RULES


include: RULES


rule all:
    default_target: True
    """Every release in config.yaml."""
    input:
        kiln.releases,
