rule executorch_lower:
    """The program: a method per bucket, and one copy of the weights."""
    input:
        kiln.inputs(paths.EXECUTORCH),
    output:
        artifact=paths.EXECUTORCH,
    log:
        "logs/executorch_lower/{graph}_{recipe}.log",
    priority: 5
    conda:
        "../envs/edgekiln.yaml"
    threads: 1
    resources:
        mem_mb=kiln.memory(base=2000, copies=8),
        runtime=kiln.minutes(base=20, per_gb=60),
    params:
        job=kiln.command,
    message:
        "Lowering {output.artifact}"
    shell:
        "{params.job} {log:q}"


rule runner:
    """The C++ server for code predictors, against the libraries in the ExecuTorch wheel."""
    input:
        kiln.inputs(paths.RUNNER),
    output:
        binary=paths.RUNNER,
    log:
        "logs/runner.log",
    conda:
        "../envs/edgekiln.yaml"
    threads: 1
    resources:
        mem_mb=1000,
        runtime=10,
    params:
        job=kiln.command,
    message:
        "Compiling {output.binary}"
    shell:
        "{params.job} {log:q}"
