"""Reads config.yaml, and explains in one line what is wrong with it."""

import json
from collections.abc import Mapping
from contextlib import chdir
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from edgekiln.config.project import Config
from edgekiln.errors import KilnError, first_line, nearest

CONFIG_FILE = Path("config.yaml")


def load_config(path: Path = CONFIG_FILE, overrides: Mapping[str, Any] | None = None) -> Config:
    """Reads and validates the config. `overrides` is what Snakemake's --config and --configfile gave."""
    settings = read_settings(path, overrides or {})
    try:
        with chdir(path.parent):  # Where a task of the user's is read from.
            return Config.model_validate(settings)
    except ValidationError as invalid:
        # A value that fits no member of a union is reported once per member; the deepest says most.
        error = max(invalid.errors(), key=lambda error: (error["type"] != "string_type", len(error["loc"])))
        raise KilnError(f"{path}: {_explain(error)}") from invalid


def read_settings(path: Path, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Reads all keys, the user's own too. Another file may stand in for config.yaml, if it has the models."""
    return overlay(_read(path) if path.exists() or "models" not in overrides else {}, overrides)


def json_schema() -> str:
    """Gives the config's schema, for editors. It describes the full forms and the short ones that are in common use."""
    schema = Config.model_json_schema()
    schema["additionalProperties"] = True
    model, graph = (schema["$defs"][name]["properties"] for name in ("Model", "Graph"))
    model["adapter"]["anyOf"].append({"type": "string"})
    model["checkpoints"]["anyOf"] += [{"type": "string"}, {"type": "array", "items": {"type": "string"}}]
    graph["quantization"] = {"anyOf": [graph["quantization"], {"enum": ["search", "plain"]}]}
    graph["buckets"]["type"] = ["array", "integer", "string"]
    shipped = schema["$defs"]["Release"]["properties"]
    shipped["graphs"] = {"anyOf": [shipped["graphs"], {"type": "array", "items": {"type": "string"}}]}
    schema["$defs"]["Choice"]["properties"]["labels"]["type"] = ["array", "string"]
    return json.dumps(schema, indent=2) + "\n"


def _read(path: Path) -> dict[str, Any]:
    try:
        content = YAML(typ="safe", pure=True).load(path.read_bytes())
    except OSError as error:
        raise KilnError(f"{path}: {error.strerror}. Run in a project, or make one: edgekiln init DIR") from error
    except MarkedYAMLError as error:
        line = error.problem_mark.line + 1
        raise KilnError(f"{path}, line {line}: {error.problem}. Correct the YAML there.") from error
    except YAMLError as error:
        raise KilnError(f"{path}: {first_line(error)}. Save it as UTF-8 text.") from error
    if not isinstance(content, dict):
        raise KilnError(f"{path}: holds no settings. It needs `models`, `graphs` and `releases`.")
    return content


def overlay(base: Any, top: Any) -> Any:
    if not (isinstance(base, Mapping) and isinstance(top, Mapping)):
        return top
    return {**base, **{key: overlay(base.get(key), value) for key, value in top.items()}}


def _explain(error: ErrorDetails) -> str:
    where = ".".join(str(step) for step in error["loc"] if "[" not in str(step))
    if error["type"] == "value_error":
        cause = str(error["ctx"]["error"])
    elif error["type"] == "missing":
        cause = "is missing. Add it."
    elif error["type"] == "literal_error":
        choices = error["ctx"]["expected"].split("'")[1::2]
        cause = f"'{error['input']}' is not one of {', '.join(choices)}. {nearest(str(error['input']), choices)}"
    else:
        cause = f"{error['msg']}, not {error['input']!r}."
    return f"{where}: {cause}" if where else cause
