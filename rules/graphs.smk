from edgekiln.buckets import bucket_of


rule edgekiln_check_samples:
    """Reads every sample of a run that asks for a verdict, so that a bad one stops it before any conversion."""
    input:
        source=kiln.model.source,
        files=kiln.model.files,
        samples=kiln.graph.measured_samples,
    output:
        checked=".edgekiln/checked/{graph}",
    log:
        "logs/check_samples/{graph}.log",
    wildcard_constraints:
        **kiln.constraints(),
    priority: 20
    localrule: True
    conda:
        "../envs/edgekiln.yaml"
    threads: 1
    resources:
        mem_mb=kiln.memory(base=1000, copies=2),
        runtime=10,
    params:
        task=kiln.graph.hosted_task,
        spans=kiln.graph.measured_spans,
        truncate=kiln.graph.truncate,
        gates=kiln.graph.own_gates,
        runtimes=kiln.graph.runtime_tokenizers,
    message:
        "Checking the samples of {wildcards.graph}"
    shell:
        kiln.script("check_samples.py")


rule trace:
    """Captures one bucket's static graph, without weights."""
    input:
        source=kiln.model.source,
        files=kiln.model.files,
        derived=kiln.model.derived,
        checked=kiln.unkeyed(".edgekiln/checked/{graph}"),
    output:
        graph="results/graphs/{graph}/L{length}.graph",
    log:
        "logs/trace/{graph}_L{length}.log",
    wildcard_constraints:
        **kiln.constraints(),
    conda:
        "../envs/edgekiln.yaml"
    threads: 1
    resources:
        mem_mb=kiln.memory(base=1000, copies=1),
        runtime=kiln.minutes(base=5, per_gb=5),
    params:
        task=kiln.graph.architecture,
        embedding=kiln.graph.embedding,
        length=lambda wildcards: bucket_of(wildcards.length),
    message:
        "Tracing {wildcards.graph} at length {wildcards.length}"
    shell:
        kiln.script("trace.py")


rule trace_marker:
    """Captures the template: the same graph at a length that no other dimension has. Only it is converted."""
    input:
        source=kiln.model.source,
        files=kiln.model.files,
        derived=kiln.model.derived,
        checked=kiln.unkeyed(".edgekiln/checked/{graph}"),
    output:
        graph="results/graphs/{graph}/marker.graph",
    log:
        "logs/trace_marker/{graph}.log",
    wildcard_constraints:
        **kiln.constraints(),
    priority: 10
    conda:
        "../envs/edgekiln.yaml"
    threads: 1
    resources:
        mem_mb=kiln.memory(base=1000, copies=1),
        runtime=kiln.minutes(base=5, per_gb=5),
    params:
        task=kiln.graph.architecture,
        embedding=kiln.graph.embedding,
    message:
        "Tracing {wildcards.graph} for conversion"
    shell:
        kiln.script("trace.py", when=kiln.graph.has_buckets)


rule export:
    """Captures one graph for all lengths, without weights."""
    input:
        source=kiln.model.source,
        files=kiln.model.files,
        derived=kiln.model.derived,
        checked=kiln.unkeyed(".edgekiln/checked/{graph}"),
    output:
        graph="results/graphs/{graph}/dynamic.pt2",
    log:
        "logs/export/{graph}.log",
    wildcard_constraints:
        **kiln.constraints(),
    priority: 10
    conda:
        "../envs/edgekiln.yaml"
    threads: 1
    resources:
        mem_mb=kiln.memory(base=1200, copies=1),
        runtime=kiln.minutes(base=10, per_gb=5),
    params:
        task=kiln.graph.dynamic_architecture,
    message:
        "Exporting {wildcards.graph} with a dynamic length"
    shell:
        kiln.script("export.py")


rule export_fused:
    """Captures a causal model for a runtime, whose attention keeps the cache itself."""
    input:
        source=kiln.model.source,
        files=kiln.model.files,
        derived=kiln.model.derived,
        checked=kiln.unkeyed(".edgekiln/checked/{graph}"),
    output:
        graph="results/graphs/{graph}/fused.pt2",
    log:
        "logs/export_fused/{graph}.log",
    wildcard_constraints:
        **kiln.constraints(),
    priority: 10
    conda:
        "../envs/edgekiln.yaml"
    threads: 1
    resources:
        mem_mb=kiln.memory(base=1200, copies=1),
        runtime=kiln.minutes(base=10, per_gb=10),
    params:
        task=kiln.graph.architecture,
    message:
        "Exporting {wildcards.graph} with fused attention"
    shell:
        kiln.script("export_fused.py")
