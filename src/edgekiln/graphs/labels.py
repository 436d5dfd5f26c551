"""Names each operator after the module that it came from. Profilers show these names too."""

import re

OWN_FORWARD = "the model's own forward"  # What messages call the root module, whose name is empty.


def label(module: str) -> str:
    """Turns a module's name into an identifier, as Core ML needs."""
    return re.sub(r"[\W_]+", "_", f"in.{module}", flags=re.ASCII).rstrip("_")


def labelled(module: str, name: str) -> str:
    return f"{label(module)}__{name}"


def label_in(name: str) -> str | None:
    found, separator, _ = name.partition("__")
    return found if separator and found.startswith("in") else None
