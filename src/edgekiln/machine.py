"""Names the processor that a figure was measured on, and limits its effect: kernels differ in speed and in results."""

import os
import platform
import re
import subprocess
import sys
from pathlib import Path

_INTEGER_FEATURES = ("avx2", "avx512f", "avx_vnni", "avx512_vnni", "amx_int8", "asimddp", "i8mm")


def cpu() -> str:
    if sys.platform == "darwin":  # Untested on a Mac.
        return subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
    info = Path("/proc/cpuinfo").read_text()
    name = re.search(r"(?m)^model name\s*: (.*)", info)
    features = [feature for feature in _INTEGER_FEATURES if feature in info.split()]
    no_vnni = ["no VNNI"] * (platform.machine() == "x86_64" and "vnni" not in info)
    return f"{name[1] if name else 'unnamed CPU'} ({', '.join([platform.machine(), *features, *no_vnni])})"


def use_common_kernels() -> None:
    """Has torch's own kernels sum in the same order with AVX-512 as with AVX2. Call it before importing torch.

    A sum's last bit can turn a rounding to fp16, and on an unstable sample that can turn a gate's verdict.
    """
    if sys.platform == "linux" and "avx512f" in cpu():
        os.environ.setdefault("ATEN_CPU_CAPABILITY", "avx2")
