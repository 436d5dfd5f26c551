rule trace:
    """One bucket's static graph, without weights."""
    input:
        kiln.inputs(paths.GRAPH),
    output:
        graph=paths.GRAPH,
    log:
        "logs/trace/{graph}_L{length}.log",
    conda:
        "../envs/edgekiln.yaml"
    threads: 1
    resources:
        mem_mb=kiln.memory(base=1000, copies=1),
        runtime=kiln.minutes(base=5, per_gb=5),
    params:
        job=kiln.command,
    message:
        "Tracing {wildcards.graph} at length {wildcards.length}"
    shell:
        "{params.job} {log:q}"


rule trace_marker:
    """The same graph at a length that no other dimension has. It is the one that gets converted."""
    input:
        kiln.inputs(paths.MARKER_GRAPH),
    output:
        graph=paths.MARKER_GRAPH,
    log:
        "logs/trace_marker/{graph}.log",
    priority: 10
    conda:
        "../envs/edgekiln.yaml"
    threads: 1
    resources:
        mem_mb=kiln.memory(base=1000, copies=1),
        runtime=kiln.minutes(base=5, per_gb=5),
    params:
        job=kiln.command,
    message:
        "Tracing {wildcards.graph} for conversion"
    shell:
        "{params.job} {log:q}"


rule export:
    """One graph for all lengths, without weights."""
    input:
        kiln.inputs(paths.DYNAMIC_GRAPH),
    output:
        graph=paths.DYNAMIC_GRAPH,
    log:
        "logs/export/{graph}.log",
    priority: 10
    conda:
        "../envs/edgekiln.yaml"
    threads: 1
    resources:
        mem_mb=kiln.memory(base=1200, copies=1),
        runtime=kiln.minutes(base=10, per_gb=5),
    params:
        job=kiln.command,
    message:
        "Exporting {wildcards.graph} with a dynamic length"
    shell:
        "{params.job} {log:q}"
