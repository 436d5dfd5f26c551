rule coreai_convert:
    """Writes the asset: a function per bucket, and one copy of the weights."""
    input:
        traces=kiln.each_bucket("results/graphs/{graph}{flavour}/L{length}.graph"),
        weights=kiln.of_model("results/weights/{model}/model.safetensors"),
        provenance=kiln.of_model("results/weights/{model}/provenance.json"),
        calibration=kiln.branch(kiln.on("coreai").is_calibrated, kiln.of_model("results/calibration/{model}.json")),
        checked=kiln.unkeyed(".edgekiln/checked/{graph}"),
    output:
        artifact=directory("results/coreai/{graph}_{recipe}.aimodel"),
    resources:
        mem_mb=kiln.memory(base=1500, copies=8),
        runtime=kiln.minutes(base=15, per_gb=30),
    params:
        recipe="{recipe}",
        functions=kiln.on("coreai").functions,
        fp32_modules=kiln.on("coreai").fp32_modules,
    message:
        "Converting {output.artifact}"
    shell:
        kiln.script("coreai_convert.py", when=kiln.builds_for("coreai"))
