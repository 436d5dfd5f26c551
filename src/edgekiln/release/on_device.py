"""Replays a Core ML release on Apple's runtime. Untested on Apple hardware: the tests use a stand-in."""

import platform
from functools import partial
from pathlib import Path
from typing import get_args

import numpy as np

from edgekiln.errors import first_line
from edgekiln.host.checksums import sha256
from edgekiln.host.golden import load_golden
from edgekiln.host.manifest import PARITY, Manifest
from edgekiln.parity.costs import median_ms
from edgekiln.parity.report import Parity, stored
from edgekiln.release.verification import Replay, Verification
from edgekiln.release.verify import golden_error, tolerance
from edgekiln.targets.coreml.run import AppleRunner
from edgekiln.targets.coreml.settings import ComputeUnits


def replay_on_device(folder: Path) -> Verification:
    manifest, parity, replays = Manifest.of(folder), Parity.load(folder / PARITY), []
    for name, graph in manifest.graphs.items():
        for units in get_args(ComputeUnits):
            runner = AppleRunner(folder / graph.artifact, units)
            for function in graph.functions:
                replay = Replay(
                    graph=name, function=function, compute_units=units, limit=tolerance(parity.graphs[name])
                )
                try:
                    _fill(replay, runner, folder / graph.golden)
                except Exception as error:  # The other units may still run it.
                    replay.rel_l2, replay.problem = None, first_line(error)
                replays.append(replay)
    chosen = [
        each for each in replays if each.compute_units == manifest.graphs[each.graph].runner_options["compute_units"]
    ]
    return Verification(
        release=manifest.release,
        verdict="pass" if chosen and all(each.passed for each in chosen) else "fail",
        machine=platform.platform(),
        artifacts={name: sha256(folder / graph.artifact) for name, graph in manifest.graphs.items()},
        replays=replays,
    )


def _fill(replay: Replay, runner: AppleRunner, golden: Path) -> None:
    call = partial(runner.run, replay.function, load_golden(golden, replay.function, "inputs"))
    actual, expected = call(), load_golden(golden, replay.function, "outputs")
    replay.rel_l2 = stored(np.max([golden_error(actual[output], expected[output]) for output in expected]))
    replay.latency_ms = round(median_ms(call)[0], 3)
    try:
        replay.placement = runner.placement(replay.function)
    except Exception as error:  # The outputs are what is verified.
        replay.note = first_line(error)
