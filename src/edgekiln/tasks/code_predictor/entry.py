"""Registers task `code-predictor`."""

from edgekiln.registry import PartKind, TaskEntry

TASKS = {
    "code-predictor": TaskEntry(
        "edgekiln.tasks.code_predictor:CodePredictor",
        parts={"decoder": PartKind(has_cache=True, has_tables=True)},
        hosts={"code-predictor": "edgekiln.host.tasks.code_predictor:CodeHost"},
        is_served=True,
        names_files=False,
    )
}
