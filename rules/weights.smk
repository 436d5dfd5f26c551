rule describe:
    """The architecture and tokenizer. Local, as it downloads and compute nodes may have no network."""
    input:
        kiln.inputs(paths.SOURCE),
    output:
        source=directory(paths.SOURCE),
    log:
        "logs/describe/{model}.log",
    priority: 10
    localrule: True
    conda:
        "../envs/edgekiln.yaml"
    threads: 1
    resources:
        mem_mb=500,
        runtime=30,
    params:
        job=kiln.command,
    message:
        "Fetching {wildcards.model}"
    shell:
        "{params.job} {log:q}"


rule layout:
    """The tensor names and shapes that checkpoints are held against."""
    input:
        kiln.inputs(paths.LAYOUT),
    output:
        layout=paths.LAYOUT,
    log:
        "logs/layout/{model}.log",
    conda:
        "../envs/edgekiln.yaml"
    threads: 1
    resources:
        mem_mb=kiln.memory(base=800, copies=0),
        runtime=5,
    params:
        job=kiln.command,
    message:
        "Listing the tensors of {wildcards.model}"
    shell:
        "{params.job} {log:q}"


rule weights:
    """The source's weights, or the mean of the selected checkpoints."""
    input:
        kiln.inputs(paths.WEIGHTS),
    output:
        weights=paths.WEIGHTS,
        provenance=paths.PROVENANCE,
    log:
        "logs/weights/{model}.log",
    wildcard_constraints:
        model=kiln.models(adapted=False),
    priority: 5
    conda:
        "../envs/edgekiln.yaml"
    threads: 1
    resources:
        mem_mb=kiln.memory(base=800, copies=3),
        runtime=kiln.minutes(base=5, per_gb=10),
    params:
        job=kiln.command,
    message:
        "Reading the weights of {wildcards.model}"
    shell:
        "{params.job} {log:q}"


rule backbone:
    """The same, once for all models that put an adapter on it."""
    input:
        kiln.inputs(paths.BACKBONE),
    output:
        weights=paths.BACKBONE,
        provenance=paths.BACKBONE_PROVENANCE,
    log:
        "logs/backbone/{backbone}.log",
    priority: 5
    conda:
        "../envs/edgekiln.yaml"
    threads: 1
    resources:
        mem_mb=kiln.memory(base=800, copies=3),
        runtime=kiln.minutes(base=5, per_gb=10),
    params:
        job=kiln.command,
    message:
        "Reading a backbone's weights"
    shell:
        "{params.job} {log:q}"


rule merge:
    """The backbone with one adapter merged in."""
    input:
        kiln.inputs(paths.WEIGHTS),
    output:
        weights=paths.WEIGHTS,
        provenance=paths.PROVENANCE,
    log:
        "logs/merge/{model}.log",
    wildcard_constraints:
        model=kiln.models(adapted=True),
    conda:
        "../envs/edgekiln.yaml"
    threads: kiln.threads
    resources:
        mem_mb=kiln.memory(base=1000, copies=5),
        runtime=kiln.minutes(base=5, per_gb=10),
    params:
        job=kiln.command,
    message:
        "Merging the adapter of {wildcards.model}"
    shell:
        "{params.job} {log:q}"
