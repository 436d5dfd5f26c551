"""Runs what has no result yet, each entry in a process of its own, and then writes the table."""

import argparse
import gc
import json
import os
import signal
import sys
import tempfile
import traceback
from contextlib import chdir
from dataclasses import asdict
from functools import cache, partial
from importlib import import_module
from pathlib import Path

import conftest  # noqa: F401  The tests' environment.
import torch
from projects import ROOT

from zoo import catalogue, operators, releases, stock, table, whole_pictures
from zoo.outcomes import Outcome

TARGETS = list(releases.RECIPES)
_SECONDS = 480
OPERATOR = "op:"
_SLOW_IMPORTS = """
    edgekiln.parity.measuring.setup edgekiln.targets.coreml.build.compile edgekiln.targets.executorch.build.compile
    edgekiln.targets.onnx.build.convert edgekiln.tasks.causal_lm edgekiln.tasks.seq2seq
    torch.onnx._internal.exporter._compat transformers.modeling_utils
""".split()


def outcomes(name, columns):
    if name.startswith(OPERATOR):
        case = operators.typical(name.removeprefix(OPERATOR))
        given = case and (*case, case[1])
    else:
        project, model = releases.prepare(name, Path.cwd())
        if name in catalogue.MODULES:
            inputs = [(torch.randn(1, *catalogue.shape_of(name)),) for _ in range(2)]
            given = stock.Called(model, model), *inputs
        elif name in whole_pictures.NAMES:
            given = whole_pictures.for_stock_converters(name, project, model)
        else:
            given = stock.whole_sequence(model)
    for column in columns:
        side, _, target = column.partition("-")
        if not given:
            yield Outcome("no sample")
        elif side == "stock":
            yield stock.convert(*given, target)
        elif name.startswith(OPERATOR):
            yield operators.convert(*case, target)
        else:
            yield releases.release(name, project, model, target)


def result_file(folder, name, column):
    return folder / column / f"{name.replace(':', '-')}.json"


def missing(folder, name, columns):
    return [column for column in columns if not result_file(folder, name, column).exists()]


def save(folder, name, column, outcome):
    result_file(folder, name, column).write_text(json.dumps(asdict(outcome)))


def start(folder, name, columns):
    """A runtime may abort on what a converter wrote, so each entry is forked."""
    gc.freeze()  # The converters collect garbage, which would walk and copy all that has been imported.
    if child := os.fork():
        return child
    try:
        signal.alarm(_SECONDS)
        log = os.open(result_file(folder, name, columns[0]).with_suffix(".log"), os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        os.dup2(log, 1), os.dup2(log, 2)
        with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
            for column, outcome in zip(columns, outcomes(name, columns), strict=True):
                save(folder, name, column, outcome)
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        os._exit(0)


def run(folder, names, columns, jobs):
    waiting, running = [name for name in names if missing(folder, name, columns)], {}
    while waiting or running:
        while waiting and len(running) < jobs:
            name = waiting.pop(0)
            running[start(folder, name, missing(folder, name, columns))] = name
        if (name := running.pop(os.wait()[0], None)) is None:
            continue
        if left := missing(folder, name, columns):
            save(folder, name, left[0], Outcome("refused", f"it crashes, or takes over {_SECONDS} s"))
            waiting[:0] = [name] if left[1:] else []
        print(name, *(read(folder, name, column).verdict for column in columns if column not in left[1:]), flush=True)


def read(folder, name, column):
    return Outcome(**json.loads(result_file(folder, name, column).read_text()))


def warm_up(columns):
    """The converters list all operators anew for each call, which takes longer than converting one."""
    from torch._export import utils
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    ONNXRegistry.from_torchlib = staticmethod(cache(ONNXRegistry.from_torchlib))
    utils._collect_all_valid_cia_ops_for_namespace = cache(utils._collect_all_valid_cia_ops_for_namespace)
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        list(outcomes(OPERATOR + "abs", columns))


def main():
    everything = [f"{side}-{target}" for side in ("edgekiln", "stock") for target in TARGETS]
    parser = argparse.ArgumentParser(prog="zoo", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"models, {OPERATOR}NAME, `models` or `operators`; by default all")
    parser.add_argument("--columns", nargs="+", choices=everything, default=everything)
    parser.add_argument(
        "--results", type=Path, default=ROOT / ".zoo/results", help="delete a result to have it run again"
    )
    parser.add_argument("--jobs", type=int, default=2)
    given = parser.parse_args()
    groups = {"models": [name for names in catalogue.GROUPS.values() for name in names]}
    groups["operators"] = [OPERATOR + name for name in operators.database()]
    folder = given.results.resolve()
    for column in given.columns:
        (folder / column).mkdir(parents=True, exist_ok=True)
    for module in _SLOW_IMPORTS:
        import_module(module)
    warm_up(given.columns)
    run(
        folder, [name for each in given.names or groups for name in groups.get(each, [each])], given.columns, given.jobs
    )
    if not any(missing(folder, name, everything) for names in groups.values() for name in names):
        sampled = [name for name in groups["operators"] if read(folder, name, everything[0]).verdict != "no sample"]
        (ROOT / "docs/support.md").write_text(
            table.page(catalogue.GROUPS | {"Operators": sampled}, partial(read, folder))
        )


main()
