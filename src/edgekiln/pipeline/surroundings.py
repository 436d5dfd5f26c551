"""Looks at what lies around a project: the user's files and rules, the hub, and the installed packages."""

from collections.abc import Callable
from functools import cache
from pathlib import Path

from edgekiln.errors import KilnError, nearest
from edgekiln.extras import EXTRAS, is_hollow, missing
from edgekiln.store.dvc.pointers import pull_request, unpulled
from edgekiln.store.users_rules import UsersRules
from edgekiln.weights.source import pin


class Surroundings:
    def __init__(self, users_rules: UsersRules, version_of: Callable[[str], str]) -> None:
        self.users_rules, self.version_of = users_rules, version_of
        self.pin = cache(pin)  # One run builds from one commit of a hub source, even if its branch moves meanwhile.

    def need(self, extra: str | None) -> None:
        """Refuses to go on without the packages of this extra."""
        for package in EXTRAS.get(extra or "", ()):
            if self.version_of(package) == "absent" or is_hollow(package):
                raise KilnError(missing(package))

    def required(self, given: Path | str, setting: str) -> Path:
        """Gives a path from the config, which must exist unless a rule of the user's makes it."""
        path = Path(given).expanduser()
        if path.exists() or self.users_rules.output_for(path):
            return path
        for absent, pointer in unpulled(path.parent).items():
            if path in (absent, *absent.parents):
                raise pull_request(path, pointer)
        hint = nearest(str(path), map(str, path.parent.glob("*"))) if any(path.parent.glob("*")) else "Create it."
        raise KilnError(f"{path}: does not exist, and `{setting}` in config.yaml needs it. {hint}")
