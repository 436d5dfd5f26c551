rule host:
    """Writes what the host code needs beside an artifact: the tokenizer and the embedding table."""
    input:
        source=kiln.model.source,
        files=kiln.model.files,
        weights=kiln.graph.host_table,
    output:
        host=directory("results/host/{graph}_{recipe}"),
    log:
        "logs/host/{graph}_{recipe}.log",
    wildcard_constraints:
        **kiln.constraints(recipe="fp16|fp32"),
    conda:
        "../envs/edgekiln.yaml"
    threads: 1
    resources:
        mem_mb=kiln.memory(base=800, copies=1),
        runtime=kiln.minutes(base=5, per_gb=2),
    params:
        task=kiln.graph.hosted_task,
        labels=kiln.model.labels,
        table_dtype="{recipe}",
    message:
        "Writing the host files of {wildcards.graph}"
    shell:
        kiln.script("host.py", when=kiln.graph.has_lengths)


rule dynamic_host:
    """Does the same for a graph that looks tokens up itself."""
    input:
        source=kiln.model.source,
        files=kiln.model.files,
    output:
        host=directory("results/host/dynamic/{graph}"),
    log:
        "logs/dynamic_host/{graph}.log",
    wildcard_constraints:
        **kiln.constraints(),
    conda:
        "../envs/edgekiln.yaml"
    threads: 1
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
