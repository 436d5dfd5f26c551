rule edgekiln_check_samples:
    """Reads every sample of a run that asks for a verdict, so that a bad one stops it before any conversion."""
    input:
        source=kiln.of_model("results/sources/{model}"),
        files=kiln.model.files,
        samples=kiln.check.samples,
    output:
        checked=".edgekiln/checked/{graph}",
    priority: 20
    localrule: True
    resources:
        mem_mb=kiln.memory(base=1000, copies=2),
        runtime=10,
    params:
        task=kiln.graph.hosted_task,
        spans=kiln.check.spans,
        truncate=kiln.graph.truncate,
        gates=kiln.check.gates,
        runtimes=kiln.check.runtime_tokenizers,
    message:
        "Checking the samples of {wildcards.graph}"
    shell:
        kiln.script("check_samples.py")


rule trace:
    """Captures one bucket's static graph, without weights."""
    input:
        source=kiln.of_model("results/sources/{model}"),
        files=kiln.model.files,
        derived=kiln.branch(kiln.model.is_own, kiln.of_model("results/derived/{model}.safetensors")),
        checked=kiln.unkeyed(".edgekiln/checked/{graph}"),
    output:
        graph="results/graphs/{graph}{flavour}/L{length}.graph",
    resources:
        mem_mb=kiln.memory(base=1000, copies=1),
        runtime=kiln.minutes(base=5, per_gb=5),
    params:
        task=kiln.graph.architecture,
        embedding=kiln.graph.embedding,
        length="{length}",
    message:
        "Tracing {wildcards.graph} at length {wildcards.length}"
    shell:
        kiln.script("trace.py")


rule trace_marker:
    """Captures the template: the same graph at a length that no other dimension has. Only it is converted."""
    input:
        source=kiln.of_model("results/sources/{model}"),
        files=kiln.model.files,
        derived=kiln.branch(kiln.model.is_own, kiln.of_model("results/derived/{model}.safetensors")),
        checked=kiln.unkeyed(".edgekiln/checked/{graph}"),
    output:
        graph="results/graphs/{graph}{flavour}/marker.graph",
    priority: 10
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
        source=kiln.of_model("results/sources/{model}"),
        files=kiln.model.files,
        derived=kiln.branch(kiln.model.is_own, kiln.of_model("results/derived/{model}.safetensors")),
        checked=kiln.unkeyed(".edgekiln/checked/{graph}"),
    output:
        graph="results/graphs/{graph}{flavour}/dynamic.pt2",
    priority: 10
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
        source=kiln.of_model("results/sources/{model}"),
        files=kiln.model.files,
        derived=kiln.branch(kiln.model.is_own, kiln.of_model("results/derived/{model}.safetensors")),
        checked=kiln.unkeyed(".edgekiln/checked/{graph}"),
    output:
        graph="results/graphs/{graph}{flavour}/fused.pt2",
    priority: 10
    resources:
        mem_mb=kiln.memory(base=1200, copies=1),
        runtime=kiln.minutes(base=10, per_gb=10),
    params:
        task=kiln.graph.architecture,
    message:
        "Exporting {wildcards.graph} with fused attention"
    shell:
        kiln.script("export_fused.py")
