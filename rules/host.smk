rule host:
    """Writes what the host code needs beside an artifact: the tokenizer and the embedding table."""
    input:
        source=kiln.of_model("results/sources/{model}"),
        files=kiln.model.files,
        weights=kiln.branch(kiln.graph.has_host_tables, kiln.of_model("results/weights/{model}/model.safetensors")),
    output:
        host=directory("results/host/{graph}{flavour}_{table_dtype}"),
    wildcard_constraints:
        table_dtype="fp16|fp32",
    resources:
        mem_mb=kiln.memory(base=800, copies=1),
        runtime=kiln.minutes(base=5, per_gb=2),
    params:
        task=kiln.graph.hosted_task,
        labels=kiln.model.labels,
        table_dtype="{table_dtype}",
    message:
        "Writing the host files of {wildcards.graph}"
    shell:
        kiln.script("host.py", when=kiln.graph.has_lengths)


rule dynamic_host:
    """Writes the host's files for a graph that looks tokens up itself."""
    input:
        source=kiln.of_model("results/sources/{model}"),
        files=kiln.model.files,
    output:
        host=directory("results/host/dynamic/{graph}"),
    resources:
        mem_mb=800,
        runtime=5,
    params:
        task=kiln.graph.hosted_task,
        labels=kiln.model.labels,
    message:
        "Writing the host files of {wildcards.graph}"
    shell:
        kiln.script("host.py", when=kiln.graph.can_do_lookups)
