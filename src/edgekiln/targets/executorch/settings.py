"""Defines the keys under a graph's `executorch`."""

from typing import Literal

from edgekiln.config.section import Section


class ExecuTorch(Section):
    backend: Literal["xnnpack", "portable", "coreml", "vulkan"] = "xnnpack"
    """The delegate. `portable` is none. One that this machine's runtime lacks builds, but does not pass."""
    route: Literal["link", "plain"] = "link"
    """link: lower once, and put each checkpoint's weights in. plain: lower each checkpoint."""
