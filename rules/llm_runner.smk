rule llm_runner_lower:
    """Writes the program that ExecuTorch's LLM runner drives, with its cache inside."""
    input:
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
        "Lowering {output.artifact}"
    shell:
        kiln.script("llm_runner_lower.py", when=kiln.builds_for("llm-runner"))
