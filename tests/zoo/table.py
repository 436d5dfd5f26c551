"""Writes docs/support.md from the zoo's results."""

import re
from collections import defaultdict

from zoo.releases import RECIPES

_TARGETS = {"coreml": "Core ML", "onnx": "ONNX", "executorch": "ExecuTorch"}
_MARKS = {"right": "yes", "refused": "no", "wrong": "wrong", "unjudged": "not judged", "not run": "not run"}
_INTRODUCTION = """# Supported models and operators

This page shows what edgekiln converts, beside each target's stock converter. `make zoo` measures it and writes it.
To try one entry, give its name: `make zoo ZOO="bloom op:cumsum"`.

Each model is a tiny instance with seeded weights. It goes through Snakemake to a gated release, in fp16 for Core ML and
in fp32 for the others; one that passes only in fp32 on Core ML is listed among the gaps.
"Yes" means that the release then equals the stock model on an input that the build never saw,
within the gate's worst-case limit. Every Core ML result is emulated, the stock converter's too.
A text encoder has two buckets, and on ExecuTorch one. big_bird is tried with `attention_type: original_full`; its
default, `block_sparse`, is refused, as the model then changes its attention with the lengths that it has seen.

The stock converters get an easier job: one fixed shape, fp32, and for a language model a plain forward pass with its
attention mask and no cache. They are coremltools (by `torch.jit.trace`, or else `torch.export`), `torch.onnx.export`,
and ExecuTorch with XNNPACK. An operator is the largest float32 sample of its entry in torch's OpInfo database,
converted in fp32 without a gate. Random and sparse operators, losses, special functions and most of
`linalg` are left out.
"""


def page(groups, read):
    """`groups` has the names under each heading, and `read` gives the outcome for a name and a column."""
    lines = [
        _INTRODUCTION,
        "## Summary\n",
        *_table("edgekiln / stock", [_counts(*group, read) for group in groups.items()]),
    ]
    operators = groups["Operators"]
    models = [name for names in groups.values() if names is not operators for name in names]
    lines += [
        "\n## Models that are converted again for each checkpoint\n",
        "On Core ML, all others are only [linked](coreml.md#linking).\n",
    ]
    lines += [f"- {name}: {_short(why)}" for name in models if (why := read(name, "edgekiln-coreml").plain)]
    for title, names in (("Models", models), ("Operators", operators)):
        lines += [
            f"\n## {title} with a gap\n",
            "| Target | Names | Stock | Why |",
            "|---|---|---|---|",
            *_gaps(names, read),
        ]
    for title, names in groups.items():
        rows = [[name, *(_marks(name, target, read) for target in RECIPES)] for name in names]
        lines += [] if names is operators else [f"\n## {title}\n", *_table("edgekiln / stock", rows)]
    return "\n".join(lines) + "\n"


def _table(corner, rows):
    return ["| " + " | ".join(row) + " |" for row in ([corner, *_TARGETS.values()], ["---"] * 4, *rows)]


def _counts(title, names, read):
    def right(column):
        return sum(read(name, column).verdict == "right" for name in names)

    return [f"{title} ({len(names)})", *(f"{right(f'edgekiln-{t}')} / {right(f'stock-{t}')}" for t in RECIPES)]


def _marks(name, target, read):
    return " / ".join(_MARKS[read(name, f"{side}-{target}").verdict] for side in ("edgekiln", "stock"))


def _gaps(names, read):
    for target, title in _TARGETS.items():
        alike = defaultdict(list)
        for name in names:
            if (ours := read(name, f"edgekiln-{target}")).verdict != "right" or ours.reason:
                why = _short(ours.reason) or "the result differs from torch's"
                alike[_MARKS[read(name, f"stock-{target}").verdict], why].append(name.removeprefix("op:"))
        yield from (f"| {title} | {', '.join(each)} | {stock} | {why} |" for (stock, why), each in alike.items())


def _short(reason):
    """The cause, without the scratch project's paths and the advice."""
    reason = re.sub(
        r"^\S+(, line \d+)?: | \(operators.py, line \d+\)| in the model's own forward|\S*/\S*/\S*", "", reason
    )
    cause = re.split(r"\. (?=[A-Z][a-z]+ (?:that|the|a|it|its|both|forward) )", reason)[0]
    return re.sub(r"[|\[\]<>\x1b]", " ", cause if len(cause) < 200 else cause[:200] + "...")
