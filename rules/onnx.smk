rule onnx_convert:
    """The converted graph, without weights. A new checkpoint does not reach it."""
    input:
        kiln.inputs(paths.ONNX_PROGRAM),
    output:
        program=paths.ONNX_PROGRAM,
    log:
        "logs/onnx_convert/{graph}.log",
    priority: 10
    conda:
        "../envs/edgekiln.yaml"
    threads: 1
    resources:
        mem_mb=kiln.memory(base=1500, copies=1),
        runtime=kiln.minutes(base=10, per_gb=10),
    params:
        job=kiln.command,
    message:
        "Converting {wildcards.graph} to ONNX"
    shell:
        "{params.job} {log:q}"


rule onnx_link:
    """The ONNX file. `data` is empty unless the weights lie outside it."""
    input:
        kiln.inputs(paths.ONNX),
    output:
        artifact=paths.ONNX,
        data=paths.ONNX_DATA,
    log:
        "logs/onnx_link/{graph}_{recipe}.log",
    conda:
        "../envs/edgekiln.yaml"
    threads: 1
    resources:
        mem_mb=kiln.memory(base=500, copies=4),
        runtime=kiln.minutes(base=5, per_gb=10),
    params:
        job=kiln.command,
    message:
        "Linking {output.artifact}"
    shell:
        "{params.job} {log:q}"
