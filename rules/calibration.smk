rule calibrate:
    """Each norm's input range on the calibration samples, and the scale that follows."""
    input:
        kiln.inputs(paths.CALIBRATION),
    output:
        calibration=paths.CALIBRATION,
    log:
        "logs/calibrate/{model}.log",
    conda:
        "../envs/edgekiln.yaml"
    threads: kiln.spare_threads
    resources:
        mem_mb=kiln.memory(base=1000, copies=2),
        runtime=kiln.minutes(base=5, per_gb=20),
    params:
        job=kiln.command,
    message:
        "Calibrating {wildcards.model}"
    shell:
        "{params.job} {log:q}"
