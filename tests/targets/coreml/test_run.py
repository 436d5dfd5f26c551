"""The Mac path, against a stand-in for MLModel. It shows how Apple's runtime is called, not that it works."""

import types
from pathlib import Path

import coremltools as ct
from projects import PARITY

from edgekiln.targets.coreml import run
from edgekiln.targets.coreml.executor import Executor


def test_a_mac_uses_predict_with_the_configured_units_and_the_report_says_so(built, monkeypatch):
    opened = []

    def model(path, function_name, compute_units):
        opened.append((function_name, compute_units))
        return types.SimpleNamespace(predict=lambda inputs: Executor(Path(path)).run(function_name, inputs))

    monkeypatch.setattr(run, "sys", types.SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(ct.models, "MLModel", model)
    assert "emulated" in built.json(PARITY)["executed_by"]
    built.set("graphs.encoder_static.coreml.compute_units", "cpu_and_ne")
    built.build()
    assert opened == [("L8", ct.ComputeUnit.CPU_AND_NE), ("L16", ct.ComputeUnit.CPU_AND_NE)]
    assert built.json(PARITY)["executed_by"] == "Apple Core ML runtime (compute units: cpu_and_ne)"
