rule release:
    """Bundles a release that has passed, and delivers it to `copy_to`."""
    input:
        parity="results/parity/{release}.json",
        graphs=kiln.release.contents,
        verification=kiln.release.verification,
    output:
        release=directory("results/release/{release}"),
    log:
        "logs/release/{release}.log",
    wildcard_constraints:
        **kiln.constraints(),
    localrule: True
    conda:
        "../envs/edgekiln.yaml"
    threads: 1
    resources:
        mem_mb=300,
        runtime=15,
    params:
        release="{release}",
        target=kiln.release.target,
        runtime=kiln.release.runtime,
        graphs=kiln.release.manifest,
        verified=kiln.release.verified,
        snippet=kiln.release.snippet,
        copy_to=kiln.unkeyed(kiln.release.copy_to),
        copy_as=kiln.unkeyed(kiln.release.copy_as),
    message:
        "Bundling {wildcards.release}"
    shell:
        kiln.script("release.py", then="deliver.py", due_if=kiln.release.pending_delivery)
