"""Words the remedy for a fault, by the stage in which it arises. A test follows each one, and then passes."""

from dataclasses import dataclass

from edgekiln.calibration.decisions import FP16_MAX, Calibration
from edgekiln.parity.measurement import Diagnosis
from edgekiln.registry import target_named

UNKNOWN = "No remedy is known."
_FOR_A_BRANCH = "Other inputs are right. If the model takes another path at this length, set a `max_length` below it."
_FOR_A_CANVAS = (
    "The padding around the picture reaches the result. Give the model's `processor` a `size` with a `height` and a "
    "`width`, so that there is none."
)
_FOR_QUANTIZATION = {
    "int4": "Raise `quantization.budget_mb` on the graph.",
    "plain": "Set `quantization: search` on the graph, which treats such layers more finely.",
    "pinned": "Remove `quantization.pin` from the graph, so that the search runs again.",
    "reused": "Remove `quantization.start_from` from the graph, so that the search runs again.",
    "search": "Lower `quantization.margin` on the graph, or add samples like this one to `calibration`.",
}


@dataclass(frozen=True)
class Circumstances:
    """Holds what the remedy depends on, besides the fault."""

    target: str
    other_route: str | None  # A setting that converts the graph in another way, if it has one left.
    ranges: Calibration | None
    is_scaled: bool  # Whether its norms are.
    method: str | None  # How the quantization was decided.
    is_padded: bool
    has_cache: bool
    has_canvas: bool  # Whether pictures are padded to one size.
    is_right_at_times: bool  # Some trial is as close as fp32 allows, so the fault depends on the input.


def fix_for(found: Diagnosis, given: Circumstances) -> str:
    if found.stage == "loading":
        return "transformers reads these files otherwise. Load the model with it, save_pretrained, and use that folder."
    if found.stage == "merge":
        return "Merge the adapter with peft, and give the result as `source`."
    if found.stage == "rewrite":
        return _for_rewrite(given)
    if found.stage == "conversion":
        return _for_conversion(given)
    if found.stage == "precision":
        return _for_precision(found, given)
    return _FOR_QUANTIZATION.get(given.method or "", UNKNOWN)


def _for_rewrite(given: Circumstances) -> str:
    """A graph that is wrong on every input, the unpadded ones too, is not wrong because of its length."""
    if given.has_canvas:
        return _FOR_A_CANVAS
    if given.has_cache or not given.is_right_at_times:
        return f"The graph does not compute what the model does. {UNKNOWN}"
    if given.is_padded:
        return "Padding or the traced length reaches the result: apply the mask there, or use ONNX, which does not pad."
    return _FOR_A_BRANCH


def _for_conversion(given: Circumstances) -> str:
    if target_named(given.target).runtime_of:
        return "Remove `runtime` from the release, and edgekiln's own host runs it."
    if given.is_right_at_times and not (given.is_padded or given.has_cache):  # The export has kept one branch.
        return _FOR_A_BRANCH
    return f"Set {given.other_route} on the graph, which converts it in another way." if given.other_route else UNKNOWN


def _for_precision(found: Diagnosis, given: Circumstances) -> str:
    culprit, target = found.culprit, target_named(given.target)
    wider = f"Use the {target.wider_recipe} recipe."
    if found.is_in_the_output:
        return f"The output varies too little for its size to be held in fp16. {wider}"
    if not (culprit and culprit.module and given.ranges) or "fp32_modules" not in target.Settings.model_fields:
        return wider
    norm = given.ranges.measurements.get(culprit.module)
    if not given.is_scaled and (norm or culprit.output_peak > FP16_MAX):
        return "Set `norm_scaling: true` on the graph."
    if norm:
        seen, now = norm.absmax, culprit.input_peak
    else:
        seen, now = given.ranges.peaks.get(culprit.module, 0), culprit.output_peak
    if 0 < 2 * seen < now:
        return f"Calibration saw only {seen:g} there: add samples like this one to `calibration`."
    return f"Set `{given.target}.fp32_modules: [{culprit.module}]` on the graph." if culprit.sudden else wider
