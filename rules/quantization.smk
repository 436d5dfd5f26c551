rule sensitivity:
    """Measures what each treatment of each layer adds to the error. All targets share the result."""
    input:
        source="results/sources/{model}",
        files=kiln.model.files,
        weights="results/weights/{model}/model.safetensors",
        samples=kiln.model.calibration_samples,
        media=kiln.model.calibration_media,
    output:
        sensitivity="results/sensitivity/{model}.json",
    threads: kiln.threads_but_one
    resources:
        mem_mb=kiln.memory(base=3000, copies=3),
        runtime=kiln.minutes(base=10, per_gb=30),
    params:
        task=kiln.model.task,
    message:
        "Ranking the layers of {wildcards.model}"
    shell:
        kiln.script("sensitivity.py", in_git=["sensitivity"])


rule decide:
    """Chooses each layer's treatment: the cheapest that meet the gate on the calibration samples."""
    input:
        source=kiln.of_model("results/sources/{model}"),
        files=kiln.model.files,
        weights=kiln.of_model("results/weights/{model}/model.safetensors"),
        samples=kiln.model.calibration_samples,
        media=kiln.model.calibration_media,
        graph=kiln.first_bucket("results/graphs/{graph}/L{length}.graph"),
        dynamic=kiln.branch(kiln.artifact.is_dynamic, kiln.of_artifact("results/graphs/{graph}{flavour}/{capture}.pt2")),
        sensitivity=kiln.branch(kiln.decisions.needs_sensitivity, kiln.of_model("results/sensitivity/{model}.json")),
        pin=kiln.decisions.pin,
        start_from=kiln.decisions.start_from,
        host=kiln.decisions.counted_host,  # Under results/host/, if a size gate counts it.
        checked=kiln.unkeyed(".edgekiln/checked/{graph}"),
    output:
        decisions="results/quantization/{target}/{graph}_{recipe}.json",
    wildcard_constraints:
        recipe="int8|lut6|lut4",
    threads: kiln.threads
    resources:
        mem_mb=kiln.memory(base=1500, copies=3),
        runtime=kiln.minutes(base=15, per_gb=60),
    params:
        task=kiln.graph.task,
        target="{target}",
        recipe="{recipe}",
        prices=kiln.decisions.prices,
        plain=kiln.decisions.plain,
        span=kiln.decisions.span,
        gates=kiln.decisions.gates,
        gate_kinds=kiln.model.gate_kinds,
        margin=kiln.decisions.margin,
    message:
        "Choosing how to quantize {wildcards.graph} ({wildcards.target} {wildcards.recipe})"
    shell:
        kiln.script("decide.py", in_git=["decisions"])


rule round_weights:
    """Rounds a causal model to 4 and 8 bits, within its budget. All targets link the same codes."""
    input:
        source=kiln.of_model("results/sources/{model}"),
        files=kiln.model.files,
        weights=kiln.of_model("results/weights/{model}/model.safetensors"),
        samples=kiln.model.calibration_samples,
        start_from=kiln.allocation.start_from,
        checked=kiln.unkeyed(".edgekiln/checked/{graph}"),
    output:
        decisions="results/int4/{graph}.json",
        codes="results/int4/{graph}.safetensors",
    threads: kiln.threads
    resources:
        mem_mb=kiln.memory(base=1500, copies=1.4),
        runtime=kiln.minutes(base=15, per_gb=20),
    params:
        task=kiln.graph.task,
        budget_mb=kiln.graph.budget_mb,
        tokens=kiln.graph.tokens,
    message:
        "Rounding {wildcards.graph} to int4"
    shell:
        kiln.script("round_weights.py", in_git=["decisions"], when=kiln.graph.is_language_model)
