"""Asks every task whether it recognises a saved model, and takes the surest answer."""

from edgekiln.registry import tasks
from edgekiln.tasks.recognition import NoTask, Plan, SavedModel
from edgekiln.weights.source import is_timm


def plan_for(saved: SavedModel) -> Plan:
    if not is_timm(saved.folder):
        _check_is_of_transformers(saved)
    plans, refusals = list[Plan](), list[NoTask]()
    for recognise in filter(None, (entry.recognise for entry in tasks().values())):
        try:
            plans += filter(None, [recognise(saved)])
        except NoTask as refusal:
            refusals.append(refusal)
    if plans:
        return max(plans, key=lambda plan: plan.certainty)
    if refusals:
        raise refusals[0]
    if not (saved.has_tokenizer or saved.has_processor):
        raise NoTask(f"it is a {saved.class_name} with neither a tokenizer nor a processor saved beside it")
    raise NoTask(f"no task gives the outputs of a {saved.class_name}")


def _check_is_of_transformers(saved: SavedModel) -> None:
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

    if not saved.model_type:
        raise NoTask("it has no config.json as transformers or timm saves it")
    if saved.model_type not in CONFIG_MAPPING_NAMES:
        raise NoTask(f"transformers has no model of the type {saved.model_type}, and remote code is never run")
