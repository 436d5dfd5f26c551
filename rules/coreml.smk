rule coreml_convert:
    """The converted program, without weights. A new checkpoint or bucket does not reach it."""
    input:
        kiln.inputs(paths.COREML_PROGRAM),
    output:
        program=directory(paths.COREML_PROGRAM),
    log:
        "logs/coreml_convert/{graph}_{recipe}.log",
    priority: 10
    conda:
        "../envs/edgekiln.yaml"
    threads: 1
    resources:
        mem_mb=kiln.memory(base=1000, copies=4),
        runtime=kiln.minutes(base=10, per_gb=10),
    params:
        job=kiln.command,
    message:
        "Converting {wildcards.graph} to Core ML {wildcards.recipe}"
    shell:
        "{params.job} {log:q}"


rule coreml_link:
    """The package: a function per bucket, and one copy of the weights."""
    input:
        kiln.inputs(paths.COREML),
    output:
        package=directory(paths.COREML),
    log:
        "logs/coreml_link/{graph}_{recipe}.log",
    conda:
        "../envs/edgekiln.yaml"
    threads: 1
    resources:
        mem_mb=kiln.memory(base=1000, copies=5),
        runtime=kiln.minutes(base=10, per_gb=30),
    params:
        job=kiln.command,
    message:
        "Linking {output.package}"
    shell:
        "{params.job} {log:q}"
