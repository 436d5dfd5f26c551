"""Names the processor that a figure was measured on, as kernels differ in speed and in results."""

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
