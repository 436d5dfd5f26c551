"""Scores boxes against annotations with COCO's own evaluation."""

import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

from edgekiln.tasks.scores import Graded, Scorer

Rows = Sequence[Sequence[Any]]


def _mean_average_precision(answers: Sequence[Rows], truths: Sequence[Rows]) -> Graded:
    """An answer's row is a label, a score and a box. A truth's is a label, a box, and perhaps the word crowd.

    A picture's merit is the sum of its right boxes' scores, less that of its wrong ones.
    """
    from pycocotools.cocoeval import COCOeval

    labels = sorted({row[0] for rows in (*answers, *truths) for row in rows})
    with redirect_stdout(io.StringIO()):
        right = _as_coco([[(row[0], row[1:5], {"iscrowd": len(row) - 5}) for row in rows] for rows in truths], labels)
        given = _as_coco([[(row[0], row[2:], {"score": row[1]}) for row in rows] for rows in answers], labels)
        evaluation = COCOeval(right, given, "bbox")
        evaluation.params.areaRng, evaluation.params.maxDets = evaluation.params.areaRng[:1], [100]
        evaluation.evaluate()
        evaluation.accumulate()
    precisions, merits = evaluation.eval["precision"], [0.0] * len(answers)
    for each in filter(None, evaluation.evalImgs):
        signs = (2 * (each["dtMatches"] > 0) - 1) * ~each["dtIgnore"].astype(bool)
        merits[each["image_id"]] += float(signs.mean(0) @ each["dtScores"])
    counted = precisions[precisions >= 0]
    return Graded({"score": float(counted.mean()) if counted.size else 0.0}, merits)


def _as_coco(pictures: Sequence[Sequence[tuple[str, Sequence[float], dict[str, Any]]]], labels: list[str]) -> Any:
    from pycocotools.coco import COCO

    annotations: list[dict[str, Any]] = []
    for index, rows in enumerate(pictures):
        for label, (left, top, right, bottom), more in rows:
            box = {"bbox": [left, top, right - left, bottom - top], "area": max((right - left) * (bottom - top), 0)}
            ids = {"id": len(annotations) + 1, "image_id": index, "category_id": labels.index(label)}
            annotations.append(ids | box | more)
    found = COCO()
    found.dataset = {"images": [{"id": index} for index in range(len(pictures))], "annotations": annotations}
    found.dataset["categories"] = [{"id": index} for index in range(len(labels))]
    found.createIndex()
    return found


MEAN_AVERAGE_PRECISION = Scorer("mAP", _mean_average_precision)
