rule llm_runner_lower:
    """Writes the program that ExecuTorch's LLM runner drives, with its cache inside."""
    input:
        graph=kiln.on("llm-runner").dynamic_graph,
        weights=kiln.model.weights,
        provenance=kiln.model.provenance,
        decisions=kiln.on("llm-runner").decisions,
        codes=kiln.on("llm-runner").codes,
        host=kiln.on("llm-runner").host,
        checked=kiln.unkeyed(".edgekiln/checked/{graph}"),
    output:
        artifact="results/llm-runner/{graph}_{recipe}/model.pte",
        tokenizer="results/llm-runner/{graph}_{recipe}/tokenizer.json",
        template="results/llm-runner/{graph}_{recipe}/chat_template.jinja",
    log:
        "logs/llm_runner_lower/{graph}_{recipe}.log",
    wildcard_constraints:
        **kiln.constraints(),
    conda:
        "../envs/edgekiln.yaml"
    threads: 1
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
