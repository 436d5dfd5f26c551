rule executorch_lower:
    """Writes the program: a method per bucket, and one copy of the weights."""
    input:
        traces=kiln.on("executorch").traces,
        dynamic=kiln.on("executorch").dynamic_graph,
        weights=kiln.model.weights,
        provenance=kiln.model.provenance,
        decisions=kiln.on("executorch").decisions,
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
        "Lowering {output.artifact}"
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
