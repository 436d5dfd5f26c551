rule coreml_convert:
    """Converts the template graph to a program without weights. A new checkpoint or bucket does not reach it."""
    input:
        template=kiln.of_artifact("results/graphs/{graph}{flavour}/{template}.graph"),
        checked=kiln.unkeyed(".edgekiln/checked/{graph}"),
    output:
        program=directory("results/programs/coreml/{graph}{flavour}_{recipe}"),
    wildcard_constraints:
        recipe="fp16|fp32",
    priority: 10
    resources:
        mem_mb=kiln.memory(base=1000, copies=4),
        runtime=kiln.minutes(base=10, per_gb=10),
    params:
        precision=kiln.on("coreml").precision,
        scale_norms=kiln.on("coreml").scale_norms,
        minimum_os=kiln.on("coreml").minimum_os,
        one_length=kiln.on("coreml").one_length,
    message:
        "Converting {wildcards.graph} to Core ML {wildcards.recipe}"
    shell:
        kiln.script("coreml_convert.py", when=kiln.builds_for("coreml"))


rule coreml_link:
    """Writes the package: a function per bucket, and one copy of the weights."""
    input:
        traces=kiln.each_bucket("results/graphs/{graph}{flavour}/L{length}.graph"),
        template=kiln.branch(
            kiln.on("coreml").is_linked, kiln.of_artifact("results/graphs/{graph}{flavour}/{template}.graph")
        ),
        program=kiln.branch(
            kiln.on("coreml").is_linked, kiln.of_artifact("results/programs/coreml/{graph}{flavour}_{precision}")
        ),
        weights=kiln.of_model("results/weights/{model}/model.safetensors"),
        provenance=kiln.of_model("results/weights/{model}/provenance.json"),
        calibration=kiln.branch(kiln.on("coreml").is_calibrated, kiln.of_model("results/calibration/{model}.json")),
        decisions=kiln.if_quantized(
            "results/quantization/coreml/{graph}_{recipe}.json", in_int4="results/int4/{graph}.json"
        ),
        codes=kiln.if_quantized(in_int4="results/int4/{graph}.safetensors"),
        image_host=kiln.branch(
            kiln.on("coreml").takes_image, kiln.of_artifact("results/host/{graph}{flavour}_{table_dtype}")
        ),
        checked=kiln.unkeyed(".edgekiln/checked/{graph}"),
    output:
        package=directory("results/coreml/{graph}_{recipe}.mlpackage"),
    resources:
        mem_mb=kiln.memory(base=1000, copies=5),
        runtime=kiln.minutes(base=10, per_gb=30),
    params:
        functions=kiln.on("coreml").functions,
        lowering=kiln.on("coreml").lowering,
        enumerated=kiln.on("coreml").enumerated,
        fp32_modules=kiln.on("coreml").fp32_modules,
        vendor_rounding=kiln.on("coreml").vendor_rounding,
    message:
        "Linking {output.package}"
    shell:
        kiln.script("coreml_link.py", when=kiln.builds_for("coreml"))
