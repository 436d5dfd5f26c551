# Builds what config.yaml describes. The rules come with the edgekiln package.

from edgekiln.pipeline.workflow import RULES


include: RULES


# Every release in config.yaml.
rule all:
    default_target: True
    input:
        kiln.releases,
