"""The Mac path, against a stand-in for MLModel. It shows how Apple's runtime is called, not that it works."""

import types
import weakref
from functools import partial
from pathlib import Path
from unittest import mock

import coremltools as ct
import numpy as np
import pytest
from coremltools.models import compute_plan
from projects import PACKAGE, PARITY, RELEASE

from edgekiln.commands.main import main
from edgekiln.errors import KilnError
from edgekiln.targets.coreml import device, run
from edgekiln.targets.coreml.executor import Executor


def test_a_mac_uses_predict_with_the_configured_units_and_the_report_says_so(built, monkeypatch):
    def model(path, function_name, compute_units):
        with Path("opened").open("a") as opened:
            print(function_name, compute_units.name, file=opened)
        return types.SimpleNamespace(predict=lambda inputs: Executor(Path(path)).run(function_name, inputs))

    monkeypatch.setattr(run, "sys", types.SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(ct.models, "MLModel", model)
    assert "emulated" in built.json(PARITY)["executed_by"]
    built.set("graphs.encoder_static.coreml.compute_units", "cpu_and_ne")
    built.build()
    assert set(Path("opened").read_text().splitlines()) == {"L8 CPU_AND_NE", "L16 CPU_AND_NE"}
    assert built.json(PARITY)["executed_by"] == "Apple Core ML runtime (compute units: cpu_and_ne)"
    assert built.json(PARITY)["graphs"]["encoder_static"]["variants"].keys() == {"every_hardware_quirk"}


@pytest.mark.parametrize(("system", "minimum_os"), [("14.6", "iOS18"), ("15.2", "iOS26")])
def test_a_mac_that_is_too_old_for_the_package_emulates_it_and_says_so(built, monkeypatch, system, minimum_os):
    for module in (run, device):
        monkeypatch.setattr(module, "sys", types.SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(run.platform, "mac_ver", lambda: (system, ("", "", ""), "arm64"))
    built.set("graphs.encoder_static.coreml.minimum_os", minimum_os)
    built.write("data/evaluation.txt", "w1 w2")
    assert PARITY in built.build() and "emulated" in built.json(PARITY)["executed_by"]
    assert main(["verify", "apple"]) == 0 and not Path("verification").exists()


class MLNeuralEngineComputeDevice:
    pass


@pytest.fixture
def mac(monkeypatch):
    """Its Neural Engine gives NaN once `broken` is set."""
    state = types.SimpleNamespace(broken=False, has_no_plan=False)

    def model(path, function_name, compute_units):
        factor = np.nan if state.broken and compute_units in (ct.ComputeUnit.ALL, ct.ComputeUnit.CPU_AND_NE) else 1
        run = partial(Executor(Path(path)).run, function_name)
        return types.SimpleNamespace(
            predict=lambda inputs: {name: y * factor for name, y in run(inputs).items()},
            get_compiled_model_path=lambda: path,
        )

    def load_plan(path, units):
        """It covers the default function alone, as Apple's does."""
        if state.has_no_plan:
            raise RuntimeError("no plan today")
        default = ct.utils.load_spec(path).description.defaultFunctionName
        block = types.SimpleNamespace(operations=range({"L8": 3, "L16": 5}[default]))
        plan.model_structure.program.functions = {default: types.SimpleNamespace(block=block)}
        return plan

    plan = mock.create_autospec(compute_plan.MLComputePlan, instance=True)
    usage = compute_plan.MLComputePlanDeviceUsage(MLNeuralEngineComputeDevice(), [])
    plan.get_compute_device_usage_for_mlprogram_operation = lambda operation: usage if operation else None
    monkeypatch.setattr(compute_plan.MLComputePlan, "load_from_path", load_plan)
    monkeypatch.setattr(device.AppleDevice, "loads", lambda device, artifact: True)
    monkeypatch.setattr(ct.models, "MLModel", model)
    return state


def test_a_release_can_require_a_verification_of_its_very_bytes(built, mac, capsys):
    built.set("releases.apple.require_verification", True)
    with pytest.raises(
        KilnError, match=r"requires a verification, and has none\. On a Mac, run `edgekiln verify apple`"
    ):
        built.build()
    assert main(["verify", "apple"]) == 0
    assert "L8 on cpu_and_ne: rel_l2 0 (limit 0.02)" in capsys.readouterr().out
    built.build()
    found = built.json(f"{RELEASE}/verification.json")
    assert found["artifacts"] == {"encoder_static": built.json(PARITY)["artifacts"][PACKAGE]}
    assert (len(found["replays"]), found["replays"][0]["placement"]) == (8, {"NeuralEngine": 2})

    built.train(300)
    with pytest.raises(KilnError, match="is for another build of encoder_static"):
        built.build()
    mac.broken = True
    assert main(["verify", "apple"]) == 1
    assert "bad: encoder_static L16 on all: rel_l2 NaN" in capsys.readouterr().out
    with pytest.raises(KilnError, match="L8, L16 did not pass on all"):
        built.build()
    built.set("graphs.encoder_static.coreml.compute_units", "cpu_and_gpu")
    assert RELEASE in built.build()


def test_off_a_mac_no_verification_is_written(built, capsys):
    built.set("releases.apple.require_verification", True)
    with mock.patch.object(device, "sys", types.SimpleNamespace(platform="linux")):
        assert main(["verify", "apple"]) == 0
    assert "no verification was written" in capsys.readouterr().out
    assert not Path("verification").exists()


def test_each_function_has_its_placement_and_a_missing_plan_is_a_note(built, mac, capsys):
    assert main(["verify", "apple"]) == 0
    replays = built.json("verification/apple.json")["replays"]
    assert [each["placement"] for each in replays[:2]] == [{"NeuralEngine": 2}, {"NeuralEngine": 4}]
    mac.has_no_plan = True
    assert main(["verify", "apple"]) == 0
    assert "no compute plan (no plan today)" in capsys.readouterr().out


def test_what_predict_was_given_outlives_the_call(built, monkeypatch):
    seen = []

    def predict(inputs):
        seen.append(weakref.ref(inputs["x"]))
        inputs["x"] = inputs["x"].astype(np.float32)  # As coremltools does.
        seen.append(weakref.ref(inputs["x"]))
        return {}

    monkeypatch.setattr(ct.models, "MLModel", lambda *_, **__: types.SimpleNamespace(predict=predict))
    runner = run.AppleRunner(Path(PACKAGE), "all")
    runner.run("L8", {"x": np.ones((1, 8, 32), np.float16)})
    assert [each() is not None for each in seen] == [True, True]
