rule release:
    """Bundles a release that has passed, and delivers it to `copy_to`."""
    input:
        parity="results/parity/{release}.json",
        artifact=kiln.release.files,  # Under results/{target}/.
        host=kiln.release.host_files,  # Under results/host/.
        golden=kiln.each_graph("results/golden/{target}/{graph}_{recipe}{plus_encoder}"),
        measurement=kiln.each_graph("results/measurements/{target}/{graph}_{recipe}{plus_encoder}.json"),
        provenance=kiln.each_graph("results/weights/{model}/provenance.json"),
        verification=kiln.release.verification,
    output:
        release=directory("results/release/{release}"),
    localrule: True
    resources:
        mem_mb=300,
        runtime=15,
    params:
        release="{release}",
        target=kiln.release.target,
        runtime=kiln.release.runtime,
        graphs=kiln.release.manifest,
        verified=kiln.release.verified,
        hosts=kiln.release.hosts,
        snippet=kiln.release.snippet,
        copy_to=kiln.unkeyed(kiln.release.copy_to),
        copy_as=kiln.unkeyed(kiln.release.copy_as),
    message:
        "Bundling {wildcards.release}"
    shell:
        kiln.script("release.py", then="deliver.py", due_if=kiln.release.pending_delivery)
