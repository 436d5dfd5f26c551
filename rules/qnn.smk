rule qnn_decide:
    """Calibrates each tensor's range, and chooses the cheapest types that meet the gate on the calibration samples."""
    input:
        source=kiln.of_model("results/sources/{model}"),
        files=kiln.model.files,
        weights=kiln.of_model("results/weights/{model}/model.safetensors"),
        samples=kiln.model.calibration_samples,
        media=kiln.model.calibration_media,
        traces=kiln.each_bucket("results/graphs/{graph}{flavour}/L{length}.graph"),
        host=kiln.of_artifact("results/host/{graph}{flavour}_{table_dtype}"),
        feeder=kiln.decisions.feeder,
        pin=kiln.decisions.pin,
        start_from=kiln.decisions.start_from,
        checked=kiln.unkeyed(".edgekiln/checked/{graph}"),
    output:
        decisions="results/quantization/qnn/{graph}_{recipe}.json",
    wildcard_constraints:
        recipe="w8a16|w8a8",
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
        gates=kiln.decisions.gates,
        gate_kinds=kiln.model.gate_kinds,
        hosts=kiln.model.hosts,
        margin=kiln.decisions.margin,
    message:
        "Choosing how to quantize {wildcards.graph} (qnn {wildcards.recipe})"
    shell:
        kiln.script("qnn_decide.py", in_git=["decisions"], when=kiln.builds_for("qnn"))


rule qnn_compile:
    """Compiles a graph for each bucket. The artifact is the ONNX file that loads the first, and `data` has the rest."""
    input:
        traces=kiln.each_bucket("results/graphs/{graph}{flavour}/L{length}.graph"),
        weights=kiln.of_model("results/weights/{model}/model.safetensors"),
        provenance=kiln.of_model("results/weights/{model}/provenance.json"),
        calibration=kiln.branch(kiln.on("qnn").is_calibrated, kiln.of_model("results/calibration/{model}.json")),
        decisions=kiln.if_quantized("results/quantization/qnn/{graph}_{recipe}.json"),
        checked=kiln.unkeyed(".edgekiln/checked/{graph}"),
    output:
        artifact="results/qnn/{graph}_{recipe}.onnx",
        data=directory("results/qnn/{graph}_{recipe}.context"),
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
    resources:
        mem_mb=1000,
        runtime=10,
    params:
        sources=kiln.runner_sources(),
    message:
        "Compiling {output.binary}"
    shell:
        kiln.script("compile_qnn_runner.py", then="make_executable.py")
