"""Asks Qualcomm's compiler, one operator at a time, what the NPU takes."""

from collections.abc import Iterable, Iterator, Mapping

from edgekiln.errors import KilnError
from edgekiln.graphs.graph import Node, Ref, Type
from edgekiln.targets.qnn.build.convert import alone
from edgekiln.targets.qnn.function import is_move, kind_of
from edgekiln.targets.qnn.provider import open_session
from edgekiln.targets.qnn.typed import Step, Typed

# It takes these in 16 bits too, but then the simulator's logarithm is all zeros and its choice crashes.
_FAULTY = ("log", "where")


def unfit_for_integers(typed: Typed, soc: str) -> list[Node]:
    """Lists the operators that must stay in fp16.

    Comparisons and casts are among them: they have no gradient, so the search would not see their error.
    """
    function, steps = typed.function, [step for step in typed.steps if not is_move(step.node)]
    known = [s.node for s in steps if kind_of(s.node) in _FAULTY or not function.is_float(s.node.outputs[0])]
    return [*known, *refused([step for step in steps if step.node not in known], function.graph.types, soc)]


def refused(steps: Iterable[Step], types: Mapping[str, Type], soc: str) -> Iterator[Node]:
    answers: dict[str, bool] = {}

    def is_taken(step: Step) -> bool:
        try:
            open_session(alone(step, types).SerializeToString(), soc)
        except KilnError:
            raise
        except Exception:  # NotOnNpu, or one of onnxruntime's errors, which share no base class.
            return False
        return True

    for step in steps:
        if (key := _form(step, types)) not in answers:
            answers[key] = is_taken(step)
        if not answers[key]:
            yield step.node


def refusal(node: Node, soc: str) -> KilnError:
    return KilnError(f"config.yaml: the NPU of {soc} refuses {node.place}. Write that step with other operators.")


def _form(step: Step, types: Mapping[str, Type]) -> str:
    """Gives a key that is the same for operators that differ only in their values."""

    def kind(leaf: object) -> object:
        if not isinstance(leaf, Ref):
            return leaf
        steps = step.reads.get(leaf.name)
        return types.get(leaf.name), steps.dtype if steps else leaf.name in step.reads

    node = step.node.with_arguments(kind)
    return repr((node.op, node.args, node.kwargs))
