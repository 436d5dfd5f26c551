"""Replays a release on its target's real runtime, on each of that device's compute units."""

import platform
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from edgekiln.errors import first_line
from edgekiln.host.release.checksums import sha256
from edgekiln.host.release.golden import load_golden
from edgekiln.host.release.manifest import PARITY, Manifest
from edgekiln.parity.measurement import stored
from edgekiln.parity.measuring.costs import median_ms
from edgekiln.parity.verdict import Parity
from edgekiln.release.verification import Replay, Verification
from edgekiln.release.verify import golden_error, tolerance
from edgekiln.targets.target import Device


def replay_on_device(folder: Path, device: Device) -> Verification:
    manifest, parity, replays = Manifest.of(folder), Parity.load(folder / PARITY), []
    for name, graph in manifest.graphs.items():
        for units in device.units:
            runner = device.open(folder / graph.artifact, units)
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


def _fill(replay: Replay, runner: Any, golden: Path) -> None:
    call = partial(runner.run, replay.function, load_golden(golden, replay.function, "inputs"))
    actual, expected = call(), load_golden(golden, replay.function, "outputs")
    replay.rel_l2 = stored(np.max([golden_error(actual[output], expected[output]) for output in expected]))
    replay.latency_ms = round(median_ms(call)[0], 3)
    try:
        replay.placement = runner.placement(replay.function)
    except Exception as error:  # The outputs are what is verified.
        replay.note = first_line(error)
