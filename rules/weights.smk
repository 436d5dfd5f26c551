rule describe:
    """Gathers the architecture and the tokenizer. It is local, as compute nodes may have no network."""
    input:
        after=kiln.unkeyed(kiln.model.training_outputs),
        saved=kiln.model.descriptions,
        extra=kiln.model.extra_files,
    output:
        source=directory("results/sources/{model}"),
    priority: 10
    localrule: True
    resources:
        mem_mb=500,
        runtime=30,
    params:
        repository=kiln.model.repository,
        revision=kiln.model.revision,
        checkpoint_config=kiln.model.checkpoint_config,
        copiers=kiln.model.copiers,
        prefetch_weights=kiln.unkeyed(kiln.model.uses_source_weights),
    message:
        "Fetching {wildcards.model}"
    shell:
        kiln.script("describe.py")


rule layout:
    """Lists the tensor names and shapes that checkpoints are held against."""
    input:
        source="results/sources/{model}",
        files=kiln.model.files,
    output:
        layout="results/layouts/{model}.json",
    resources:
        mem_mb=800,
        runtime=5,
    params:
        task=kiln.model.saved_architecture,
    message:
        "Listing the tensors of {wildcards.model}"
    shell:
        kiln.script("layout.py")


rule weights:
    """Reads the source's weights, or averages the selected checkpoints."""
    input:
        layout=kiln.model.layouts,  # results/layouts/{model}.json, of each model that shares these weights
        checkpoints=kiln.model.checkpoint_files,
        source=kiln.model.source_weights,
    output:
        weights="results/weights/{model}/model.safetensors",
        provenance="results/weights/{model}/provenance.json",
    wildcard_constraints:
        model=kiln.models(adapted=False),
    priority: 5
    resources:
        mem_mb=kiln.memory(base=800, copies=3),
        runtime=kiln.minutes(base=5, per_gb=10),
    params:
        origin=kiln.model.origin,
        checkpoints=kiln.model.checkpoints,
        reading=kiln.model.reading,
        needs_head=True,
    message:
        "Reading the weights of {wildcards.model}"
    shell:
        kiln.script("average.py", in_git=["provenance"])


rule backbone:
    """Reads or averages the weights once for all models that put an adapter on them."""
    input:
        layout=kiln.model.layouts,  # results/layouts/{model}.json, of each model that shares these weights
        checkpoints=kiln.model.checkpoint_files,
        source=kiln.model.source_weights,
    output:
        weights="results/backbones/{backbone}/model.safetensors",
        provenance="results/backbones/{backbone}/provenance.json",
    priority: 5
    resources:
        mem_mb=kiln.memory(base=800, copies=3),
        runtime=kiln.minutes(base=5, per_gb=10),
    params:
        origin=kiln.model.origin,
        checkpoints=kiln.model.checkpoints,
        reading=kiln.model.reading,
    message:
        "Reading a backbone's weights"
    shell:
        kiln.script("average.py", in_git=["provenance"])


rule merge:
    """Merges one adapter into its backbone."""
    input:
        source="results/sources/{model}",
        files=kiln.model.files,
        base=kiln.of_model("results/backbones/{backbone}/model.safetensors"),
        provenance=kiln.of_model("results/backbones/{backbone}/provenance.json"),
        adapter=kiln.model.adapter_files,
    output:
        weights="results/weights/{model}/model.safetensors",
        provenance="results/weights/{model}/provenance.json",
    wildcard_constraints:
        model=kiln.models(adapted=True),
    threads: kiln.threads
    resources:
        mem_mb=kiln.memory(base=1000, copies=5),
        runtime=kiln.minutes(base=5, per_gb=10),
    params:
        task=kiln.model.architecture,
        adapter=kiln.model.adapter,
    message:
        "Merging the adapter of {wildcards.model}"
    shell:
        kiln.script("merge.py", in_git=["provenance"])


rule derive:
    """Saves what a module of the user's works out from its checkpoint while it loads. For most, that is nothing."""
    input:
        source="results/sources/{model}",
        files=kiln.model.files,
        weights="results/weights/{model}/model.safetensors",
    output:
        derived="results/derived/{model}.safetensors",
    priority: 5
    resources:
        mem_mb=kiln.memory(base=800, copies=2),
        runtime=kiln.minutes(base=5, per_gb=2),
    params:
        task=kiln.model.architecture,
    message:
        "Loading {wildcards.model} as its own code does"
    shell:
        kiln.script("derive.py", when=kiln.model.is_own)
