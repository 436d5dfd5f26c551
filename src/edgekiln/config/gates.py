"""Limits that a release must meet."""

from typing import Annotated

from pydantic import Field

from edgekiln.config.section import Section

Error = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Share = Annotated[float, Field(ge=0, le=1)]


class Gates(Section):
    rel_l2_mean: Error | None = None
    """Highest mean, over samples, of |artifact - model| / |model|. Default for fp16: 0.01."""
    rel_l2_max: Error | None = None
    """Highest relative error of any sample. Default for fp32: 0.0001."""
    cosine_min: Share | None = None
    """Lowest cosine similarity of any sample. Default for fp16: 0.99."""
    token_cosine_min: Share | None = None
    """Lowest cosine similarity of any single token. No default."""
    label_agreement: Share | None = None
    """Lowest share of labels equal to the model's, where a head gives labels. Default: 0.99; fp32: 0.999."""


DEFAULTS = {
    "fp32": Gates(rel_l2_max=1e-4, label_agreement=0.999),
    "fp16": Gates(rel_l2_mean=0.01, cosine_min=0.99, label_agreement=0.99),
}
LOWER_BOUNDS = frozenset({"cosine_min", "token_cosine_min", "label_agreement"})
