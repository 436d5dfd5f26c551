"""Finds the fault in a graph that misses a release's gates. For one that meets them, it loads no model."""

import logging
from dataclasses import fields

from edgekiln.errors import first_line
from edgekiln.parity.gate import strays
from edgekiln.parity.measurement import Findings, Measurement
from edgekiln.registry import target_named
from edgekiln.store.job import Job


def build(job: Job) -> None:
    measured, findings = Measurement.load(job.inputs["measurement"]), Findings()
    # A decoder's fault may lie in what its encoder hands over, though the encoder meets its own gates.
    fed = [(Measurement.load(path), job.params["fed_limits"][name]) for name, path in job.group("fed").items()]
    if not measured.problems and any(strays(*each) for each in [(measured, job.params["limits"]), *fed]):
        try:
            findings = _look_into(job, measured)
        except Exception as error:  # The verdict stands without it.
            logging.getLogger("edgekiln").warning(
                "The error could not be traced to its stage (%s: %s).", type(error).__name__, first_line(error)
            )
    findings.save(job.outputs["findings"])


def _look_into(job: Job, measured: Measurement) -> Findings:
    from edgekiln.parity.diagnosis.diagnose import diagnose
    from edgekiln.parity.measuring.answers import shared_store
    from edgekiln.parity.measuring.setup import Settings, Setup

    params = job.params
    target_named(params["target"]).prepare_process()
    settings = Settings(**{field.name: params[field.name] for field in fields(Settings)})
    setup = Setup(job.inputs, settings, job.output.parent, shared_store(job))
    return diagnose(setup, measured, params["limits"], params["other_route"])
