"""Jobs in real processes, whose torch must not use AVX-512 where the processor has it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from edgekiln.machine import cpu
from edgekiln.store import workers
from edgekiln.store.job import Job
from edgekiln.store.launch import ADDRESS

SCRIPT = """
import torch

def build(job):
    job.outputs["kernels"].write_text(torch.backends.cpu.get_cpu_capability())
"""


@pytest.mark.skipif("avx512f" not in cpu(), reason="needs a processor with AVX-512")
@pytest.mark.parametrize("has_workers", [False, True])
def test_a_job_sums_as_it_would_with_avx2(tmp_path, monkeypatch, has_workers):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("ATEN_CPU_CAPABILITY", raising=False)
    Path("logs").mkdir()
    Path("script.py").write_text(SCRIPT)
    job = Job(script=Path("script.py"), inputs={}, outputs={"kernels": Path("results/kernels.txt")})
    Path("job.json").write_text(job.model_dump_json())
    address = {ADDRESS: workers.start({"torch": "torch"}, {})} if has_workers else {}
    command = [sys.executable, "-m", "edgekiln.store.launch", "job.json", "job.log"]
    subprocess.run(command, env=os.environ | address | {"OMP_NUM_THREADS": "1"}, check=True)
    assert Path("results/kernels.txt").read_text() == "AVX2"
