rule sensitivity:
    """What each treatment of each layer adds to the error. All targets share it."""
    input:
        kiln.inputs(paths.SENSITIVITY),
    output:
        sensitivity=paths.SENSITIVITY,
    log:
        "logs/sensitivity/{model}.log",
    conda:
        "../envs/edgekiln.yaml"
    threads: kiln.threads
    resources:
        mem_mb=kiln.memory(base=3000, copies=3),
        runtime=kiln.minutes(base=10, per_gb=30),
    params:
        job=kiln.command,
    message:
        "Ranking the layers of {wildcards.model}"
    shell:
        "{params.job} {log:q}"


rule decide:
    """Each layer's treatment: the cheapest that meet the gate on the calibration samples."""
    input:
        kiln.inputs(paths.DECISIONS),
    output:
        decisions=paths.DECISIONS,
    log:
        "logs/decide/{target}_{graph}_{recipe}.log",
    conda:
        "../envs/edgekiln.yaml"
    threads: kiln.threads
    resources:
        mem_mb=kiln.memory(base=1500, copies=3),
        runtime=kiln.minutes(base=15, per_gb=60),
    params:
        job=kiln.command,
    message:
        "Choosing how to quantize {wildcards.graph} ({wildcards.target} {wildcards.recipe})"
    shell:
        "{params.job} {log:q}"
