rule onnx_convert:
    """Converts the dynamic graph, without weights. A new checkpoint does not reach it."""
    input:
        graph="results/graphs/{graph}{flavour}/dynamic.pt2",
        checked=kiln.unkeyed(".edgekiln/checked/{graph}"),
    output:
        program="results/programs/onnx/{graph}{flavour}.onnx",
    priority: 10
    resources:
        mem_mb=kiln.memory(base=1500, copies=1),
        runtime=kiln.minutes(base=10, per_gb=10),
    params:
        opset=kiln.on("onnx").opset,
    message:
        "Converting {wildcards.graph} to ONNX"
    shell:
        kiln.script("onnx_convert.py")


rule onnx_link:
    """Writes the ONNX file. `data` is empty unless the weights lie outside it."""
    input:
        program=kiln.of_artifact("results/programs/onnx/{graph}{flavour}.onnx"),
        weights=kiln.of_model("results/weights/{model}/model.safetensors"),
        provenance=kiln.of_model("results/weights/{model}/provenance.json"),
        decisions=kiln.if_quantized(
            "results/quantization/onnx/{graph}_{recipe}.json", in_int4="results/int4/{graph}.json"
        ),
        codes=kiln.if_quantized(in_int4="results/int4/{graph}.safetensors"),
        checked=kiln.unkeyed(".edgekiln/checked/{graph}"),
    output:
        artifact="results/onnx/{graph}_{recipe}.onnx",
        data="results/onnx/{graph}_{recipe}.onnx.data",
    resources:
        mem_mb=kiln.memory(base=500, copies=4),
        runtime=kiln.minutes(base=5, per_gb=10),
    params:
        recipe="{recipe}",
        ir_version=kiln.on("onnx").ir_version,
        max_length=kiln.on("onnx").limit,
        external_data=kiln.on("onnx").external_data,
        metadata=kiln.on("onnx").metadata,
        data_name="{graph}_{recipe}.onnx.data",  # The file refers to it, so a twin graph's result would not do.
    message:
        "Linking {output.artifact}"
    shell:
        kiln.script("onnx_link.py", when=kiln.builds_for("onnx"))
