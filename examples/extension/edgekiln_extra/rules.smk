rule torchscript:
    """Writes a TorchScript file for each bucket."""
    input:
        traces=kiln.on("torchscript").traces,
        weights=kiln.model.weights,
    output:
        artifact=directory("results/torchscript/{graph}_{recipe}"),
    log:
        "logs/torchscript/{graph}_{recipe}.log",
    wildcard_constraints:
        **kiln.constraints(),
    shell:
        kiln.script("edgekiln_extra.build", when=kiln.builds_for("torchscript"))
