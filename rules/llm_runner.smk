rule llm_runner_outline:
    """Notes the weights' shapes and each layer's treatment, which is all that lowering needs of a checkpoint."""
    input:
        dynamic=kiln.of_artifact("results/graphs/{graph}{flavour}/fused.pt2"),
        weights=kiln.of_model("results/weights/{model}/model.safetensors"),
        provenance=kiln.of_model("results/weights/{model}/provenance.json"),
        decisions=kiln.if_quantized(
            "results/quantization/llm-runner/{graph}_{recipe}.json", in_int4="results/int4/{graph}.json"
        ),
        host=kiln.of_artifact("results/host/{graph}{flavour}_{table_dtype}"),
    output:
        outline="results/programs/llm-runner/{graph}_{recipe}.json",
    priority: 5
    resources:
        mem_mb=1000,
        runtime=5,
    message:
        "Outlining the weights of {wildcards.graph} ({wildcards.recipe})"
    shell:
        kiln.script("executorch_outline.py", when=kiln.builds_for("llm-runner"))


rule llm_runner_convert:
    """Lowers the fused graph with placeholders for weights."""
    input:
        graph=kiln.of_artifact("results/graphs/{graph}{flavour}/fused.pt2"),
        outline="results/programs/llm-runner/{graph}_{recipe}.json",
        checked=kiln.unkeyed(".edgekiln/checked/{graph}"),
    output:
        program=directory("results/programs/llm-runner/{graph}_{recipe}_lowered"),
    priority: 10
    resources:
        mem_mb=kiln.memory(base=2000, copies=3),
        runtime=kiln.minutes(base=20, per_gb=30),
    params:
        cache=kiln.on("llm-runner").cache,
        backend=kiln.on("llm-runner").backend,
        recipe="{recipe}",
    message:
        "Lowering {wildcards.graph} for the LLM runner ({wildcards.recipe})"
    shell:
        kiln.script("llm_runner_convert.py", when=kiln.builds_for("llm-runner"))


rule llm_runner_lower:
    """Writes the program that ExecuTorch's LLM runner drives, with its cache inside."""
    input:
        program=kiln.branch(kiln.on("llm-runner").is_linked, "results/programs/llm-runner/{graph}_{recipe}_lowered"),
        graph=kiln.of_artifact("results/graphs/{graph}{flavour}/fused.pt2"),
        weights=kiln.of_model("results/weights/{model}/model.safetensors"),
        provenance=kiln.of_model("results/weights/{model}/provenance.json"),
        decisions=kiln.if_quantized(
            "results/quantization/llm-runner/{graph}_{recipe}.json", in_int4="results/int4/{graph}.json"
        ),
        codes=kiln.if_quantized(in_int4="results/int4/{graph}.safetensors"),
        host=kiln.of_artifact("results/host/{graph}{flavour}_{table_dtype}"),
        checked=kiln.unkeyed(".edgekiln/checked/{graph}"),
    output:
        artifact="results/llm-runner/{graph}_{recipe}/model.pte",
        tokenizer="results/llm-runner/{graph}_{recipe}/tokenizer.json",
        template="results/llm-runner/{graph}_{recipe}/chat_template.jinja",
    resources:
        mem_mb=kiln.memory(base=2000, copies=3),
        runtime=kiln.minutes(base=20, per_gb=30),
    params:
        cache=kiln.on("llm-runner").cache,
        backend=kiln.on("llm-runner").backend,
        recipe="{recipe}",
    message:
        "Linking {output.artifact}"
    shell:
        kiln.script("llm_runner_lower.py", when=kiln.builds_for("llm-runner"))
