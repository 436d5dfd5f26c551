rule measure:
    """Runs the saved artifact through the host code that ships, against the user's own model."""
    input:
        source=kiln.model.source,
        files=kiln.model.files,
        samples=kiln.model.evaluation_samples,
        media=kiln.model.evaluation_media,
        calibration_samples=kiln.model.calibration_samples,
        calibration_media=kiln.model.calibration_media,
        # The reference.
        base=kiln.model.base,
        adapter=kiln.model.adapter_files,
        pretrained=kiln.model.pretrained,
        # What is judged.
        shipped=kiln.measurement.shipped,
        encoder=kiln.measurement.encoder_files,
        server=kiln.measurement.server,
        # For locating a fault.
        baseline=kiln.measurement.baseline,
        weights=kiln.model.weights,
        traces=kiln.artifact.traces,
        calibration=kiln.artifact.calibration,
        ranges=kiln.artifact.ranges,
        decisions=kiln.artifact.decisions,
        codes=kiln.artifact.codes,
    output:
        measurement="results/measurements/{target}/{graph}_{recipe}.json",
        golden=directory("results/golden/{target}/{graph}_{recipe}"),
    log:
        "logs/measure/{target}_{graph}_{recipe}.log",
    wildcard_constraints:
        **kiln.constraints(graph=kiln.MEASURED),
    conda:
        "../envs/edgekiln.yaml"
    threads: kiln.threads
    resources:
        mem_mb=kiln.memory(base=1000, copies=6, in_int4=1.6),
        runtime=kiln.minutes(base=10, per_gb=60),
    params:
        task=kiln.measurement.task,
        adapter=kiln.model.adapter,
        hub=kiln.model.hub_weights,
        target="{target}",
        recipe=kiln.measurement.recipe,
        functions=kiln.artifact.functions,
        span=kiln.measurement.span,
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
        other_route=kiln.artifact.other_route,
        share_samples=kiln.model.share_samples,
        platform=kiln.measurement.platform,
        latency=kiln.unkeyed("logs/latency/{target}/{graph}_{recipe}.json"),
    message:
        "Measuring {wildcards.graph} ({wildcards.target} {wildcards.recipe}) against the model"
    shell:
        kiln.script("measure.py", in_git=["measurement"])


rule costs:
    """Measures size and speed against fp32. The times go to logs/latency/."""
    input:
        artifacts=kiln.release.artifacts,
        baselines=kiln.release.baselines,
        golden=kiln.release.golden,
        weights=kiln.release.weights_to_compare,
        hosts=kiln.release.budgeted_hosts,
    output:
        costs="results/costs/{release}.json",
    log:
        "logs/costs/{release}.log",
    wildcard_constraints:
        **kiln.constraints(),
    conda:
        "../envs/edgekiln.yaml"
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
        platform=kiln.release.timed_on,
    message:
        "Timing {wildcards.release} against fp32"
    shell:
        kiln.script("costs.py", in_git=["costs"], when=kiln.release.costs)


rule samples:
    """Lists every sample's text from the artifact, from the model, and as it should be."""
    input:
        measurements=kiln.release.measurements,
    output:
        samples="results/samples/{release}.jsonl",
    log:
        "logs/samples/{release}.log",
    wildcard_constraints:
        **kiln.constraints(),
    localrule: True
    conda:
        "../envs/edgekiln.yaml"
    threads: 1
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
        measurements=kiln.release.measurements,
        costs=kiln.release.costs,
        samples=kiln.release.samples,
    output:
        parity=report("results/parity/{release}.json", category="edgekiln"),
    log:
        "logs/gate/{release}.log",
    wildcard_constraints:
        **kiln.constraints(),
    localrule: True
    conda:
        "../envs/edgekiln.yaml"
    threads: 1
    resources:
        mem_mb=200,
        runtime=5,
    params:
        release="{release}",
        graphs=kiln.release.judged,
        gates=kiln.release.gates,
    message:
        "Judging {wildcards.release}"
    shell:
        kiln.script("gate.py", then="stop_on_fail.py", metrics=["parity"], due_if=kiln.release.failure)
