rule qnn_decide:
    """Calibrates each tensor's range, and chooses the cheapest types that meet the gate on the calibration samples."""
    input:
        source=kiln.model.source,
        files=kiln.model.files,
        weights=kiln.model.weights,
        samples=kiln.model.calibration_samples,
        media=kiln.model.calibration_media,
        traces=kiln.on("qnn").traces,
        host=kiln.on("qnn").host,
        feeder=kiln.decisions_on("qnn").feeder,
        pin=kiln.decisions_on("qnn").pin,
        start_from=kiln.decisions_on("qnn").start_from,
        checked=kiln.unkeyed(".edgekiln/checked/{graph}"),
    output:
        decisions="results/quantization/qnn/{graph}_{recipe}.json",
    log:
        "logs/qnn_decide/{graph}_{recipe}.log",
    wildcard_constraints:
        **kiln.constraints(recipe="w8a16|w8a8"),
    conda:
        "../envs/edgekiln.yaml"
    threads: kiln.threads
    resources:
        mem_mb=kiln.memory(base=2500, copies=8),
        runtime=kiln.minutes(base=15, per_gb=90),
    params:
        task=kiln.graph.hosted_task,
        recipe="{recipe}",
        soc=kiln.on("qnn").soc,
        functions=kiln.on("qnn").functions,
        span=kiln.on("qnn").span,
        gates=kiln.decisions_on("qnn").gates,
        margin=kiln.decisions_on("qnn").margin,
    message:
        "Choosing how to quantize {wildcards.graph} (qnn {wildcards.recipe})"
    shell:
        kiln.script("qnn_decide.py", in_git=["decisions"], when=kiln.builds_for("qnn"))


rule qnn_compile:
    """Compiles a graph for each bucket. The artifact is the ONNX file that loads the first, and `data` has the rest."""
    input:
        traces=kiln.on("qnn").traces,
        weights=kiln.model.weights,
        provenance=kiln.model.provenance,
        calibration=kiln.on("qnn").calibration,
        decisions=kiln.on("qnn").decisions,
        checked=kiln.unkeyed(".edgekiln/checked/{graph}"),
    output:
        artifact="results/qnn/{graph}_{recipe}.onnx",
        data=directory("results/qnn/{graph}_{recipe}.context"),
    log:
        "logs/qnn_compile/{graph}_{recipe}.log",
    wildcard_constraints:
        **kiln.constraints(),
    conda:
        "../envs/edgekiln.yaml"
    threads: 1
    resources:
        mem_mb=kiln.memory(base=1500, copies=8),
        runtime=kiln.minutes(base=10, per_gb=60),
    params:
        recipe="{recipe}",
        soc=kiln.on("qnn").soc,
        functions=kiln.on("qnn").functions,
        share_weights=kiln.on("qnn").share_weights,
        context_name=kiln.on("qnn").context_name,
    message:
        "Compiling {output.artifact}"
    shell:
        kiln.script("qnn_compile.py", when=kiln.builds_for("qnn"))


rule qnn_runner:
    """Compiles the C++ server for code predictors on the NPU. It loads onnxruntime when it starts."""
    output:
        binary="results/runner/edgekiln-runner-qnn",
    log:
        "logs/qnn_runner.log",
    conda:
        "../envs/edgekiln.yaml"
    threads: 1
    resources:
        mem_mb=1000,
        runtime=10,
    params:
        sources=kiln.runner_files,
    message:
        "Compiling {output.binary}"
    shell:
        kiln.script("compile_qnn_runner.py", then="make_executable.py")
