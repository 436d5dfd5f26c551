rule executorch_outline:
    """Notes the weights' shapes and each layer's treatment, which most new checkpoints leave as they were."""
    input:
        traces=kiln.each_bucket("results/graphs/{graph}{flavour}/L{length}.graph"),
        dynamic=kiln.branch(
            kiln.on("executorch").is_dynamic, kiln.of_artifact("results/graphs/{graph}{flavour}/dynamic.pt2")
        ),
        weights=kiln.of_model("results/weights/{model}/model.safetensors"),
        provenance=kiln.of_model("results/weights/{model}/provenance.json"),
        decisions=kiln.if_quantized(
            "results/quantization/executorch/{graph}_{recipe}.json", in_int4="results/int4/{graph}.json"
        ),
    output:
        outline="results/programs/executorch/{graph}_{recipe}.json",
    priority: 5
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
        traces=kiln.each_bucket("results/graphs/{graph}{flavour}/L{length}.graph"),
        dynamic=kiln.branch(
            kiln.on("executorch").is_dynamic, kiln.of_artifact("results/graphs/{graph}{flavour}/dynamic.pt2")
        ),
        outline="results/programs/executorch/{graph}_{recipe}.json",
        checked=kiln.unkeyed(".edgekiln/checked/{graph}"),
    output:
        program=directory("results/programs/executorch/{graph}_{recipe}_lowered"),
    priority: 10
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
        program=kiln.branch(kiln.on("executorch").is_linked, "results/programs/executorch/{graph}_{recipe}_lowered"),
        traces=kiln.each_bucket("results/graphs/{graph}{flavour}/L{length}.graph"),
        dynamic=kiln.branch(
            kiln.on("executorch").is_dynamic, kiln.of_artifact("results/graphs/{graph}{flavour}/dynamic.pt2")
        ),
        weights=kiln.of_model("results/weights/{model}/model.safetensors"),
        provenance=kiln.of_model("results/weights/{model}/provenance.json"),
        decisions=kiln.if_quantized(
            "results/quantization/executorch/{graph}_{recipe}.json", in_int4="results/int4/{graph}.json"
        ),
        codes=kiln.if_quantized(in_int4="results/int4/{graph}.safetensors"),
        checked=kiln.unkeyed(".edgekiln/checked/{graph}"),
    output:
        artifact="results/executorch/{graph}_{recipe}.pte",
    priority: 5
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
    resources:
        mem_mb=1000,
        runtime=10,
    params:
        sources=kiln.runner_sources(extra="executorch"),
    message:
        "Compiling {output.binary}"
    shell:
        kiln.script("compile_runner.py", then="make_executable.py")
