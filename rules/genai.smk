rule genai_convert:
    """Converts the fused graph, without weights. A new checkpoint does not reach it."""
    input:
        graph="results/graphs/{graph}/fused.pt2",
        checked=kiln.unkeyed(".edgekiln/checked/{graph}"),
    output:
        program="results/programs/genai/{graph}.onnx",
    log:
        "logs/genai_convert/{graph}.log",
    wildcard_constraints:
        **kiln.constraints(),
    priority: 10
    conda:
        "../envs/edgekiln.yaml"
    threads: 1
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
        program=kiln.on("genai").program,
        weights=kiln.model.weights,
        provenance=kiln.model.provenance,
        decisions=kiln.on("genai").decisions,
        codes=kiln.on("genai").codes,
        checked=kiln.unkeyed(".edgekiln/checked/{graph}"),
    output:
        artifact="results/genai/{graph}_{recipe}/model.onnx",
        data="results/genai/{graph}_{recipe}/model.onnx.data",
    log:
        "logs/genai_link/{graph}_{recipe}.log",
    wildcard_constraints:
        **kiln.constraints(),
    conda:
        "../envs/edgekiln.yaml"
    threads: 1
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
        program=kiln.on("genai").program,
        host=kiln.on("genai").host,
    output:
        config="results/genai/{graph}_{recipe}/genai_config.json",
        tokenizer="results/genai/{graph}_{recipe}/tokenizer.json",
        tokenizer_config="results/genai/{graph}_{recipe}/tokenizer_config.json",
        template="results/genai/{graph}_{recipe}/chat_template.jinja",
    log:
        "logs/genai_files/{graph}_{recipe}.log",
    wildcard_constraints:
        **kiln.constraints(),
    conda:
        "../envs/edgekiln.yaml"
    threads: 1
    resources:
        mem_mb=500,
        runtime=5,
    params:
        cache=kiln.on("genai").cache,
    message:
        "Writing {output.config}"
    shell:
        kiln.script("genai_files.py", when=kiln.builds_for("genai"))
