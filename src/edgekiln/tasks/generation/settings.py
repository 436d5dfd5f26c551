"""Holds the key and the gates that the entries of the tasks which write text share."""

from edgekiln.config.gates import Gate
from edgekiln.config.generation import Generation
from edgekiln.config.task_settings import TaskSettings

TEXT_GATES = (
    Gate(
        "chrf_drop", "Most that chrF may be below the model's.", fp16=0.5, quantized=1.5, int4=5, per_changed_token=100
    ),
    Gate(
        "chrf", "Lowest chrF against the references.", 10, 10, 10, 10, is_floor=True, bounds=(0, 100), is_absolute=True
    ),
    Gate("empty_outputs", "Most samples for which the output is empty.", is_absolute=True),
)


class GenerationSettings(TaskSettings):
    generation: Generation = Generation()
    """How a model that generates is prompted and stopped."""
