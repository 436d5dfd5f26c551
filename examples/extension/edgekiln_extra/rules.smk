rule torchscript:
    """Writes a TorchScript file for each bucket."""
    input:
        traces=kiln.each_bucket("results/graphs/{graph}/L{length}.graph"),
        weights=kiln.of_model("results/weights/{model}/model.safetensors"),
    output:
        artifact=directory("results/torchscript/{graph}_{recipe}"),
    shell:
        kiln.script("edgekiln_extra.build", when=kiln.builds_for("torchscript"))
