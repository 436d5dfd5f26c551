rule genai_convert:
    """Converts the fused graph, without weights. A new checkpoint does not reach it."""
    input:
        graph="results/graphs/{graph}{flavour}/fused.pt2",
        checked=kiln.unkeyed(".edgekiln/checked/{graph}"),
    output:
        program="results/programs/genai/{graph}{flavour}.onnx",
    priority: 10
    resources:
        mem_mb=kiln.memory(base=1500, copies=1),
        runtime=kiln.minutes(base=10, per_gb=10),
    message:
        "Converting {wildcards.graph} for onnxruntime-genai"
    shell:
        kiln.script("genai_convert.py")


rule genai_link:
    """Writes the ONNX file, with its weights in a second one."""
    input:
        program=kiln.of_artifact("results/programs/genai/{graph}{flavour}.onnx"),
        weights=kiln.of_model("results/weights/{model}/model.safetensors"),
        provenance=kiln.of_model("results/weights/{model}/provenance.json"),
        decisions=kiln.if_quantized(
            "results/quantization/genai/{graph}_{recipe}.json", in_int4="results/int4/{graph}.json"
        ),
        codes=kiln.if_quantized(in_int4="results/int4/{graph}.safetensors"),
        checked=kiln.unkeyed(".edgekiln/checked/{graph}"),
    output:
        artifact="results/genai/{graph}_{recipe}/model.onnx",
        data="results/genai/{graph}_{recipe}/model.onnx.data",
    resources:
        mem_mb=kiln.memory(base=500, copies=1),
        runtime=kiln.minutes(base=10, per_gb=10),
    params:
        recipe="{recipe}",
        ir_version=8,
        max_length=None,
        external_data=True,
        metadata=kiln.on("genai").metadata,
        data_name="model.onnx.data",
    message:
        "Linking {output.artifact}"
    shell:
        kiln.script("onnx_link.py", when=kiln.builds_for("genai"))


rule genai_files:
    """Writes what genai reads beside the model. `template` is empty if the model has none."""
    input:
        program=kiln.of_artifact("results/programs/genai/{graph}{flavour}.onnx"),
        host=kiln.of_artifact("results/host/{graph}{flavour}_{table_dtype}"),
    output:
        config="results/genai/{graph}_{recipe}/genai_config.json",
        tokenizer="results/genai/{graph}_{recipe}/tokenizer.json",
        tokenizer_config="results/genai/{graph}_{recipe}/tokenizer_config.json",
        template="results/genai/{graph}_{recipe}/chat_template.jinja",
    resources:
        mem_mb=500,
        runtime=5,
    params:
        cache=kiln.on("genai").cache,
    message:
        "Writing {output.config}"
    shell:
        kiln.script("genai_files.py", when=kiln.builds_for("genai"))
