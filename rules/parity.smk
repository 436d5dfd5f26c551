rule host:
    """What the host code needs beside an artifact: the tokenizer and the embedding table."""
    input:
        kiln.inputs(paths.HOST),
    output:
        host=directory(paths.HOST),
    log:
        "logs/host/{graph}_{recipe}.log",
    conda:
        "../envs/edgekiln.yaml"
    threads: 1
    resources:
        mem_mb=kiln.memory(base=800, copies=1),
        runtime=kiln.minutes(base=5, per_gb=2),
    params:
        job=kiln.command,
    message:
        "Writing the host files of {wildcards.graph}"
    shell:
        "{params.job} {log:q}"


rule dynamic_host:
    """The same for a graph that does its own lookups."""
    input:
        kiln.inputs(paths.DYNAMIC_HOST),
    output:
        host=directory(paths.DYNAMIC_HOST),
    log:
        "logs/dynamic_host/{graph}.log",
    conda:
        "../envs/edgekiln.yaml"
    threads: 1
    resources:
        mem_mb=kiln.memory(base=800, copies=0),
        runtime=kiln.minutes(base=5, per_gb=2),
    params:
        job=kiln.command,
    message:
        "Writing the host files of {wildcards.graph}"
    shell:
        "{params.job} {log:q}"


rule measure:
    """The saved artifact, through the shipping host code, against the unmodified model."""
    input:
        kiln.inputs(paths.MEASUREMENT),
    output:
        measurement=paths.MEASUREMENT,
        golden=directory(paths.GOLDEN),
    log:
        "logs/measure/{target}_{graph}_{recipe}.log",
    wildcard_constraints:
        graph=paths.MEASURED,
    conda:
        "../envs/edgekiln.yaml"
    threads: kiln.threads
    resources:
        mem_mb=kiln.memory(base=1000, copies=6),
        runtime=kiln.minutes(base=10, per_gb=60),
    params:
        job=kiln.command,
    message:
        "Measuring {wildcards.graph} ({wildcards.target} {wildcards.recipe}) against the model"
    shell:
        "{params.job} {log:q}"


rule costs:
    """Size and speed against fp32. The times go to logs/latency/."""
    input:
        kiln.inputs(paths.COSTS),
    output:
        costs=paths.COSTS,
    log:
        "logs/costs/{release}.log",
    conda:
        "../envs/edgekiln.yaml"
    threads: kiln.quiet_threads
    resources:
        mem_mb=kiln.memory(base=1000, copies=4),
        runtime=kiln.minutes(base=10, per_gb=20),
    params:
        job=kiln.command,
    message:
        "Timing {wildcards.release} against fp32"
    shell:
        "{params.job} {log:q}"


rule samples:
    """Every sample's text from the artifact, from the model, and as it should be."""
    input:
        kiln.inputs(paths.SAMPLES),
    output:
        samples=paths.SAMPLES,
    log:
        "logs/samples/{release}.log",
    localrule: True
    conda:
        "../envs/edgekiln.yaml"
    threads: 1
    resources:
        mem_mb=200,
        runtime=5,
    params:
        job=kiln.command,
    message:
        "Listing the outputs of {wildcards.release}"
    shell:
        "{params.job} {log:q}"


rule gate:
    """The verdict. A fail stops the build here and keeps the report."""
    input:
        kiln.inputs(paths.PARITY),
    output:
        parity=paths.PARITY,
    log:
        "logs/gate/{release}.log",
    localrule: True
    conda:
        "../envs/edgekiln.yaml"
    threads: 1
    resources:
        mem_mb=200,
        runtime=5,
    params:
        job=kiln.command,
    message:
        "Judging {wildcards.release}"
    shell:
        "{params.job} {log:q}"
