rule release:
    """The self-contained bundle, and its delivery to `copy_to`."""
    input:
        kiln.inputs(paths.RELEASE),
    output:
        release=directory(paths.RELEASE),
    log:
        "logs/release/{release}.log",
    localrule: True
    conda:
        "../envs/edgekiln.yaml"
    threads: 1
    resources:
        mem_mb=300,
        runtime=15,
    params:
        job=kiln.command,
    message:
        "Bundling {wildcards.release}"
    shell:
        "{params.job} {log:q}"
