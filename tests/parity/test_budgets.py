"""What `size_mb` counts, and what a speed gate leaves out."""

import os
import subprocess
import sys
import time

import pytest
from projects import APP, contents

from edgekiln.parity.measuring.costs import median_ms


def test_size_mb_counts_the_folder_that_the_app_gets(project):
    project.ship("coreml", "encoder_static", "fp16")
    files = contents(project / APP)
    reports = ("README.md", "manifest.json", "parity.json")
    carried = sum(len(content) for name, content in files.items() if name not in reports) / 1e6
    package = sum(len(content) for name, content in files.items() if ".mlpackage" in name) / 1e6
    report = project.ship("coreml", "encoder_static", "fp16", gates={"size_mb": (package + carried) / 2})
    assert sum(report["size"].values()) == pytest.approx(carried, abs=1e-4) and report["nearest"]["gate"] == "size_mb"
    assert all(part in report["reasons"][0] for part in ("the release has size_mb", "model", "tables", "golden data"))
    assert project.ship("coreml", "encoder_static", "fp16", gates={"size_mb": carried + 1e-4})["reasons"] == []


@pytest.mark.skipif(sys.platform != "linux", reason="pins processes to a core")
def test_time_on_which_another_program_had_the_core_is_left_out_and_a_wait_is_not():
    def work():
        until = time.thread_time() + 0.02
        while time.thread_time() < until:
            pass

    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    rivals = [subprocess.Popen(["sh", "-c", "while :; do :; done"]) for _ in range(3)]
    try:
        worked, waited = median_ms(work, lambda: time.sleep(0.1))
    finally:
        os.sched_setaffinity(0, cores)
        for rival in rivals:
            rival.kill()
            rival.wait()
    assert worked < 30 and waited >= 100
