rule executorch_outline:
    """Notes the weights' shapes and each layer's treatment, which most new checkpoints leave as they were."""
    input:
        traces=kiln.on("executorch").traces,
        dynamic=kiln.on("executorch").dynamic_graph,
        weights=kiln.model.weights,
        provenance=kiln.model.provenance,
        decisions=kiln.on("executorch").decisions,
    output:
        outline="results/programs/executorch/{graph}_{recipe}.json",
    log:
        "logs/executorch_outline/{graph}_{recipe}.log",
    wildcard_constraints:
        **kiln.constraints(),
    priority: 5
    conda:
        "../envs/edgekiln.yaml"
    threads: 1
    resources:
        mem_mb=1000,
        runtime=5,
    message:
        "Outlining the weights of {wildcards.graph} ({wildcards.recipe})"
    shell:
        kiln.script("executorch_outline.py", when=kiln.builds_for("executorch"))


rule executorch_convert:
    """Lowers the graphs with placeholders for weights."""
    input:
        traces=kiln.on("executorch").traces,
        dynamic=kiln.on("executorch").dynamic_graph,
        outline="results/programs/executorch/{graph}_{recipe}.json",
        checked=kiln.unkeyed(".edgekiln/checked/{graph}"),
    output:
        program=directory("results/programs/executorch/{graph}_{recipe}_lowered"),
    log:
        "logs/executorch_convert/{graph}_{recipe}.log",
    wildcard_constraints:
        **kiln.constraints(),
    priority: 10
    conda:
        "../envs/edgekiln.yaml"
    threads: 1
    resources:
        mem_mb=kiln.memory(base=2000, copies=8),
        runtime=kiln.minutes(base=20, per_gb=60),
    params:
        limit=kiln.on("executorch").limit,
        backend=kiln.on("executorch").backend,
        recipe="{recipe}",
    message:
        "Lowering {wildcards.graph} to ExecuTorch {wildcards.recipe}"
    shell:
        kiln.script("executorch_convert.py", when=kiln.builds_for("executorch"))


rule executorch_lower:
    """Writes the program: a method per bucket, and one copy of the weights. It lowers only where it cannot link."""
    input:
        program=kiln.on("executorch").converted,
        traces=kiln.on("executorch").traces,
        dynamic=kiln.on("executorch").dynamic_graph,
        weights=kiln.model.weights,
        provenance=kiln.model.provenance,
        decisions=kiln.on("executorch").decisions,
        codes=kiln.on("executorch").codes,
        checked=kiln.unkeyed(".edgekiln/checked/{graph}"),
    output:
        artifact="results/executorch/{graph}_{recipe}.pte",
    log:
        "logs/executorch_lower/{graph}_{recipe}.log",
    wildcard_constraints:
        **kiln.constraints(),
    priority: 5
    conda:
        "../envs/edgekiln.yaml"
    threads: 1
    resources:
        mem_mb=kiln.memory(base=2000, copies=8),
        runtime=kiln.minutes(base=20, per_gb=60),
    params:
        functions=kiln.on("executorch").functions,
        limit=kiln.on("executorch").limit,
        backend=kiln.on("executorch").backend,
        recipe="{recipe}",
    message:
        "Linking {output.artifact}"
    shell:
        kiln.script("executorch_lower.py", when=kiln.builds_for("executorch"))


rule runner:
    """Compiles the C++ server for code predictors, against the libraries in the ExecuTorch wheel."""
    output:
        binary="results/runner/edgekiln-runner",
    log:
        "logs/runner.log",
    conda:
        "../envs/edgekiln.yaml"
    threads: 1
    resources:
        mem_mb=1000,
        runtime=10,
    params:
        sources=kiln.runner_sources,
    message:
        "Compiling {output.binary}"
    shell:
        kiln.script("compile_runner.py", then="make_executable.py")
