# What the model's own answers depend on.
_of_reference = dict(
    source=kiln.of_model("results/sources/{model}"),
    files=kiln.model.files,
    samples=kiln.model.evaluation_samples,
    media=kiln.model.evaluation_media,
    calibration_samples=kiln.model.calibration_samples,
    calibration_media=kiln.model.calibration_media,
    base=kiln.branch(
        kiln.model.is_adapted,
        kiln.of_model("results/backbones/{backbone}/model.safetensors"),
        otherwise=kiln.of_model("results/weights/{model}/model.safetensors"),
    ),
    adapter=kiln.model.adapter_files,
    pretrained=kiln.model.pretrained,
)
# Measuring and diagnosing both load the model and run the artifact, so they share these.
_on_trial = dict(
    **_of_reference,
    # What is judged. Each is an artifact, which its target's rules put under results/{target}/, and its results/host/.
    shipped=kiln.measurement.shipped,
    encoder=kiln.measurement.encoder_files,
    baseline=kiln.measurement.baseline,
    server=kiln.measurement.server,
    # The stages on the way to it.
    weights=kiln.of_model("results/weights/{model}/model.safetensors"),
    traces=kiln.each_bucket("results/graphs/{graph}{flavour}/L{length}.graph"),
    calibration=kiln.branch(kiln.artifact.is_calibrated, kiln.of_model("results/calibration/{model}.json")),
    ranges=kiln.branch(kiln.artifact.reads_ranges, kiln.of_model("results/calibration/{model}.json")),
    decisions=kiln.if_quantized(
        "results/quantization/{target}/{graph}_{recipe}.json", in_int4="results/int4/{graph}.json"
    ),
    codes=kiln.if_quantized(in_int4="results/int4/{graph}.safetensors"),
)
_trial_settings = dict(
    task=kiln.measurement.task,
    hosts=kiln.model.hosts,
    adapter=kiln.model.adapter,
    hub=kiln.model.hub_weights,
    target=kiln.artifact.name,
    recipe=kiln.measurement.recipe,
    functions=kiln.artifact.functions,
    span=kiln.artifact.span,
    truncate=kiln.graph.truncate,
    precision=kiln.artifact.precision,
    fp32_modules=kiln.artifact.fp32_modules,
    try_fp16=kiln.artifact.try_fp16,
    encoder=kiln.measurement.encoder,
    runner=kiln.measurement.runner,
    runner_options=kiln.artifact.runner_options,
    simulation=kiln.measurement.simulation,
    own_recipe=kiln.artifact.recipe,
    max_samples=kiln.artifact.max_samples,
    share_samples=kiln.model.share_samples,
    reference_threads=kiln.unkeyed(kiln.cores_but_one),
    platform=kiln.measurement.platform,
)


rule edgekiln_reference:
    """Computes the model's answers while the artifact is being built. They serve every target."""
    input:
        **_of_reference,
    output:
        answered=".edgekiln/answered/{target}/{graph}_{recipe}",
    priority: 1
    threads: kiln.threads_but_one
    resources:
        mem_mb=kiln.memory(base=1000, copies=2),
        runtime=kiln.minutes(base=10, per_gb=20),
    params:
        task=kiln.measurement.task,
        adapter=kiln.model.adapter,
        hub=kiln.model.hub_weights,
        span=kiln.artifact.span,
        truncate=kiln.graph.truncate,
        max_samples=kiln.artifact.max_samples,
    message:
        "Running the model of {wildcards.graph} on its samples"
    shell:
        kiln.script("reference.py")


rule measure:
    """Runs the saved artifact through the host code that ships, against the user's own model."""
    input:
        **_on_trial,
        answered=kiln.unkeyed(kiln.branch(kiln.answers_ahead, ".edgekiln/answered/{target}/{graph}_{recipe}")),
    output:
        measurement="results/measurements/{target}/{graph}_{recipe}.json",
        golden=directory("results/golden/{target}/{graph}_{recipe}"),
    threads: kiln.threads
    resources:
        mem_mb=kiln.memory(base=1000, copies=6, in_int4=1.6),
        runtime=kiln.minutes(base=10, per_gb=60),
    params:
        **_trial_settings,
        latency=kiln.unkeyed(kiln.measurement.latency),
    message:
        "Measuring {wildcards.graph} ({wildcards.target} {wildcards.recipe}) against the model"
    shell:
        kiln.script("measure.py", in_git=["measurement"])


use rule measure as measure_with_encoder with:
    output:
        measurement="results/measurements/{target}/{graph}_{recipe}+{encoder}_{encoder_recipe}.json",
        golden=directory("results/golden/{target}/{graph}_{recipe}+{encoder}_{encoder_recipe}"),


rule diagnose:
    """Finds the stage and the module at fault in a graph that misses the release's gates. Else it loads no model."""
    input:
        **_on_trial,
        measurement=kiln.of_measurement("results/measurements/{target}/{graph}_{recipe}{plus_encoder}.json"),
        fed=kiln.diagnosis.fed_measurements,
    output:
        findings="results/diagnoses/{release}/{graph}.json",
    threads: kiln.threads
    resources:
        mem_mb=kiln.memory(base=1000, copies=6, in_int4=1.6),
        runtime=kiln.minutes(base=10, per_gb=60),
    params:
        **_trial_settings,
        limits=kiln.diagnosis.limits,
        fed_limits=kiln.diagnosis.fed_limits,
        gate_kinds=kiln.release.gate_kinds,
        other_route=kiln.artifact.other_route,
    message:
        "Looking for faults in {wildcards.graph} of {wildcards.release}"
    shell:
        kiln.script("diagnose.py", in_git=["findings"])


rule costs:
    """Measures size and speed against fp32. The times go to logs/latency/."""
    input:
        artifacts=kiln.release.artifacts,  # Under results/{target}/, as are their baselines in fp32.
        baselines=kiln.release.baselines,
        golden=kiln.each_graph("results/golden/{target}/{graph}_{recipe}{plus_encoder}"),
        weights=kiln.release.weights_to_compare,
        artifact=kiln.release.files,  # With a runtime's tokenizer.
        host=kiln.release.host_files,
    output:
        costs="results/costs/{release}.json",
    threads: kiln.quiet_threads
    resources:
        mem_mb=kiln.memory(base=1000, copies=4),
        runtime=kiln.minutes(base=10, per_gb=20),
    params:
        release="{release}",
        target=kiln.release.target,
        runner=kiln.release.runner,
        runner_options=kiln.release.runner_options,
        limits=kiln.release.cost_limits,
        budgets=kiln.release.budgets,
        is_whole=kiln.release.is_whole,
        platform=kiln.release.timed_on,
    message:
        "Timing {wildcards.release} against fp32"
    shell:
        kiln.script("costs.py", in_git=["costs"], when=kiln.release.has_costs)


rule check_client:
    """Runs the evaluation samples through the Kotlin library, against the Python host."""
    input:
        artifact=kiln.release.files,  # Under results/{target}/.
        host=kiln.release.host_files,  # Under results/host/.
        golden=kiln.each_graph("results/golden/{target}/{graph}_{recipe}{plus_encoder}"),
        measurement=kiln.each_graph("results/measurements/{target}/{graph}_{recipe}{plus_encoder}.json"),
        provenance=kiln.each_graph("results/weights/{model}/provenance.json"),
        source=kiln.each_graph("results/sources/{model}"),
        samples=kiln.shipment.samples,
        read=kiln.shipment.files_that_tasks_read,
    output:
        check="results/clients/{release}/kotlin.json",
    threads: kiln.threads
    resources:
        mem_mb=kiln.memory(base=2500, copies=3),
        runtime=kiln.minutes(base=15, per_gb=30),
    params:
        target=kiln.release.target,
        graphs=kiln.release.manifest,
        tasks=kiln.release.tasks,
        hosts=kiln.release.hosts,
        runner=kiln.release.runner,
        library=kiln.release.client_sources,
    message:
        "Running the samples of {wildcards.release} through the Kotlin library"
    shell:
        kiln.script("check_client.py", in_git=["check"], when=kiln.release.gates_client)


rule samples:
    """Lists every sample's text from the artifact, from the model, and as it should be."""
    input:
        measurements=kiln.each_graph("results/measurements/{target}/{graph}_{recipe}{plus_encoder}.json"),
    output:
        samples="results/samples/{release}.jsonl",
    localrule: True
    resources:
        mem_mb=200,
        runtime=5,
    message:
        "Listing the outputs of {wildcards.release}"
    shell:
        kiln.script("samples.py", in_git=["samples"])


rule gate:
    """Gives the verdict. A fail stops the build here, and keeps the report."""
    input:
        measurements=kiln.each_graph("results/measurements/{target}/{graph}_{recipe}{plus_encoder}.json"),
        findings=kiln.each_graph("results/diagnoses/{release}/{graph}.json"),
        costs=kiln.branch(kiln.release.has_costs, "results/costs/{release}.json"),
        client=kiln.branch(kiln.release.gates_client, "results/clients/{release}/kotlin.json"),
        samples=kiln.branch(kiln.release.writes_texts, "results/samples/{release}.jsonl"),  # So it is there after a fail.
    output:
        parity=report("results/parity/{release}.json", category="edgekiln"),
    localrule: True
    resources:
        mem_mb=200,
        runtime=5,
    params:
        release="{release}",
        graphs=kiln.release.judged,
        gates=kiln.release.gates,
        gate_kinds=kiln.release.gate_kinds,
    message:
        "Judging {wildcards.release}"
    shell:
        kiln.script("gate.py", then="stop_on_fail.py", metrics=["parity"], due_if=kiln.release.failure)
