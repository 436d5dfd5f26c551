"""Puts the differences between two runs of a job into words."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from edgekiln.store.keys.records import Record


def changes(before: Record, now: Record) -> list[str]:
    return [
        *input_changes(before, now),
        *(f"file {path}, which the task reads, changed" for path in before.changed_since()),
        *setting_changes(before.settings, now.settings),
        *(f"code {name} {_verb(before.code, now.code, name)}" for name in _differing(before.code, now.code)),
        *version_changes(before.versions, now.versions),
    ]


def input_changes(before: Record, now: Record) -> Iterator[str]:
    old, new = ({content.path: content.md5 for content in r.inputs.values()} for r in (before, now))
    return (f"input {path} {_verb(old, new, path)}" for path in _differing(old, new))


def setting_changes(before: Mapping[str, Any], now: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for name in _differing(before, now):
        old, new = before.get(name), now.get(name)
        if isinstance(old, dict) and isinstance(new, dict):
            yield from setting_changes(old, new, f"{prefix}{name}.")
        else:
            yield f"setting {prefix}{name} changed from {_short(old)} to {_short(new)}"


def version_changes(before: Mapping[str, str], now: Mapping[str, str]) -> Iterator[str]:
    for name in _differing(before, now):
        yield f"package {name} is {now.get(name, 'not used')}, and was {before.get(name, 'not used')}"


def _differing(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    return sorted(name for name in {*old, *new} if old.get(name) != new.get(name))


def _verb(old: Mapping[str, Any], new: Mapping[str, Any], name: str) -> str:
    return "was added" if name not in old else "was removed" if name not in new else "changed"


def _short(value: Any) -> str:
    if isinstance(value, list):
        value = [item.get("name", item) if isinstance(item, dict) else item for item in value]
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 120 else f"{text[:117]}..."
