rule calibrate:
    """Measures each norm's input range on the calibration samples, and decides its scale."""
    input:
        source="results/sources/{model}",
        files=kiln.model.files,
        weights="results/weights/{model}/model.safetensors",
        samples=kiln.model.calibration_samples,
        media=kiln.model.calibration_media,
    output:
        calibration="results/calibration/{model}.json",
    threads: kiln.threads_beside_longer
    resources:
        mem_mb=kiln.memory(base=1000, copies=2),
        runtime=kiln.minutes(base=5, per_gb=20),
    params:
        task=kiln.model.task,
    message:
        "Calibrating {wildcards.model}"
    shell:
        kiln.script("calibrate.py", in_git=["calibration"])
