# All that a release is made of, once it has passed its gate.
_candidate = dict(
    parity="results/parity/{release}.json",
    artifact=kiln.release.files,  # Under results/{target}/.
    host=kiln.release.host_files,  # Under results/host/.
    golden=kiln.each_graph("results/golden/{target}/{graph}_{recipe}{plus_encoder}"),
    measurement=kiln.each_graph("results/measurements/{target}/{graph}_{recipe}{plus_encoder}.json"),
    provenance=kiln.each_graph("results/weights/{model}/provenance.json"),
)


rule compare:
    """Holds a release that has passed against the version that has shipped. A regression stops the build here."""
    input:
        **_candidate,
        shipped=kiln.shipment.baseline,  # Under history/{release}/. A first release has none.
        # If the samples have changed, the shipped version is run on them.
        source=kiln.each_graph("results/sources/{model}"),
        samples=kiln.shipment.samples,
        read=kiln.shipment.files_that_tasks_read,
    output:
        comparison="results/comparisons/{release}.json",
    resources:
        mem_mb=kiln.memory(base=1000, copies=2),
        runtime=kiln.minutes(base=10, per_gb=30),
    params:
        target=kiln.release.built_for,
        graphs=kiln.shipment.asked,
        is_whole=kiln.release.is_whole,
        hosts=kiln.release.hosts,
        runner=kiln.release.runner,
    message:
        "Comparing {wildcards.release} with the shipped version"
    shell:
        kiln.script("compare.py", then="stop_on_regression.py", due_if=kiln.shipment.regression, is_late=True)


rule release:
    """Bundles a release that may ship, notes it in its history, and delivers it to `copy_to`."""
    input:
        **_candidate,
        comparison="results/comparisons/{release}.json",
        verification=kiln.release.verification,
    output:
        release=directory("results/release/{release}"),
    wildcard_constraints:
        release=kiln.release_names(held=False),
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
        client=kiln.release.client,
        copy_to=kiln.unkeyed(kiln.release.copy_to),
        copy_as=kiln.unkeyed(kiln.release.copy_as),
    message:
        "Bundling {wildcards.release}"
    shell:
        kiln.script("release.py", then="ship.py", due_if=kiln.shipment.pending_shipment)


rule rolled_back:
    """Takes the place of the rule above while a rollback is in force."""
    input:
        held=kiln.shipment.held,  # Under history/{release}/.
    output:
        release=directory("results/release/{release}"),
    wildcard_constraints:
        release=kiln.release_names(held=True),
    localrule: True
    resources:
        mem_mb=300,
        runtime=15,
    params:
        copy_to=kiln.unkeyed(kiln.release.copy_to),
        copy_as=kiln.unkeyed(kiln.release.copy_as),
    message:
        "Restoring the version of {wildcards.release} that a rollback holds"
    shell:
        kiln.script("roll_back.py", then="roll_back.py", due_if=kiln.shipment.pending_delivery)
