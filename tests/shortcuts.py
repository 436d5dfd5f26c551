"""Spares the tests' one long process the work that a library does anew for each build, although it gives the same."""

import shutil
import time
from functools import cache

import snakemake.workflow
from torch._export import utils
from torch.onnx._internal.exporter._registration import ONNXRegistry

from edgekiln.store.keys import code
from edgekiln.store.keys.code import LIBRARY, WORKFLOW

_KEPT_SECONDS = 7 * 24 * 3600


def take():
    ONNXRegistry.from_torchlib = staticmethod(cache(ONNXRegistry.from_torchlib))
    utils._materialize_cpp_cia_ops = cache(utils._materialize_cpp_cia_ops)
    snakemake.workflow.parse = _parsing_our_rules_once(snakemake.workflow.parse)
    code.fingerprint_of = _reading_our_code_once(code.fingerprint_of)


def drop_old_conversions(folder):
    for path in folder.glob("*"):
        if path.stat().st_mtime < time.time() - _KEPT_SECONDS:
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def _reading_our_code_once(read):
    """A test that edits the library does so in a copy."""
    read_once, ours = cache(read), f"{LIBRARY}/"
    return lambda path, *module: (read_once if str(path).startswith(ours) else read)(path, *module)


def _parsing_our_rules_once(parse):
    parsed = {}

    def parse_once(file, workflow, linemap, rulecount=0):
        key = file.get_path_or_uri(secret_free=True), rulecount
        if key not in parsed or not key[0].startswith(str(WORKFLOW / "rules")):
            lines = {}
            parsed[key] = parse(file, workflow, lines, rulecount=rulecount), lines
        linemap.update(parsed[key][1])
        return parsed[key][0]

    return parse_once
