"""Finds the code that a job runs by following its imports, and the packages that this code uses."""

import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.util import find_spec
from pathlib import Path

from edgekiln.errors import KilnError
from edgekiln.store.keys.fingerprint import Fingerprint, fingerprint
from edgekiln.store.keys.packages import is_installed, relevant_packages

LIBRARY = Path(__file__).resolve().parents[3]
# A wheel carries rules/, scripts/, envs/ and the examples inside the package; a checkout has them at its top.
WORKFLOW = LIBRARY / "edgekiln/workflow" if (LIBRARY / "edgekiln/workflow").is_dir() else LIBRARY.parent

# These start, store and report jobs; what a job writes does not depend on them.
_PLUMBING = tuple(f"edgekiln.{name}" for name in ("pipeline", "store", "errors", "extras", "progress", "registry"))


@dataclass(frozen=True)
class Closure:
    files: dict[str, str]  # From a label that is the same on every machine, to the file's fingerprint.
    packages: frozenset[str]
    users: dict[str, Path]  # The files that are not edgekiln's, by their labels.


@dataclass(frozen=True)
class _Module:
    name: str
    path: Path
    root: Path  # The folder it is imported from.

    @cached_property
    def label(self) -> str:
        return self.path.relative_to(self.root).as_posix()


def closure(script: Path | None, modules: Iterable[str] = ()) -> Closure:
    """`modules` are loaded by name, where no import shows it: dotted names, or a user's .py files."""
    walk = _Walk()
    if script:
        # Another package's script may import that package from its source.
        walk.roots += [] if script.is_relative_to(WORKFLOW / "scripts") else [script.parent]
        walk.pending.append((f"scripts/{script.name}", _Module(script.stem, script, LIBRARY)))
    for module in modules:
        if module.endswith(".py"):
            path = Path(module)
            walk.roots += [path.parent, Path()]
            walk.pending.append((path.name, _Module(path.stem, path, path.parent)))
        else:
            walk.roots += () if module.startswith("edgekiln.") else _editable_roots(module.partition(".")[0])
            walk.reach(module)
    return walk.finish()


class _Walk:
    def __init__(self) -> None:
        self.roots: list[Path] = []  # Where the user's code is imported from.
        self.pending: list[tuple[str, _Module]] = []  # Each with its label.
        self._reached: set[str] = set()
        self._packages: set[str] = set()
        self._roots_with = cache(_roots_with)  # Asked for each name that is imported from a package.

    def reach(self, name: str) -> None:
        if name in self._reached or name.startswith(_PLUMBING):
            return
        self._reached.add(name)
        package = name.partition(".")[0]
        if package == "edgekiln":
            found = _in_library(name)
        else:
            found = _first_found(name, self._roots_with(package, tuple(self.roots)))
        self.pending += [(module.label, module) for module in found]
        if not found:
            self._packages.add(package)

    def finish(self) -> Closure:
        prints: dict[str, Fingerprint] = {}
        users: dict[str, Path] = {}
        while self.pending:
            label, module = self.pending.pop()
            if label in prints:
                continue
            prints[label] = fingerprint_of(module.path, module.name)
            if module.root is not LIBRARY:
                users[label] = module.path.absolute()
            for name in prints[label].imports:
                self.reach(name)
        by_text = users if any(prints[label].reads_source for label in users) else {}
        files = {label: each.of_text if label in by_text else each.of_behaviour for label, each in prints.items()}
        return Closure(dict(sorted(files.items())), relevant_packages(self._packages), users)


def users_imports(file: Path) -> list[str]:
    """Lists the files of the user's own that this one imports."""
    names = (name for name in fingerprint_of(file, file.stem).imports if name.partition(".")[0] != "edgekiln")
    found = (_first_found(name, _roots_with(name.partition(".")[0], (file.parent, Path()))) for name in names)
    return sorted({module.label for modules in found for module in modules})


def check_covered(code: Closure, loaded: Iterable[str]) -> None:
    """Reading imports misses a changed sys.path or a computed name, and edits there would go unnoticed."""
    for name in loaded:
        file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
        path = Path(file if isinstance(file, str) else "")
        if path.suffix != ".py" or not path.is_file() or is_installed(path):
            continue
        # By its place and not its name, as multiprocessing lists the job's launcher again as `__mp_main__`.
        if path.resolve().is_relative_to(LIBRARY / "edgekiln"):
            continue
        if {fingerprint_of(path).of_behaviour, fingerprint_of(path).of_text}.isdisjoint(code.files.values()):
            raise KilnError(
                f"{path}: the task loads it in a way that reading the code does not show, so edits to it would be "
                "missed. Import it by name, from beside the task, the project's folder or PYTHONPATH."
            )


@cache
def _in_library(name: str) -> list[_Module]:
    return list(_locate(name, LIBRARY))


def _roots_with(package: str, roots: tuple[Path, ...]) -> list[Path]:
    """Lists the user's folders that have this package or module. Seldom does any."""
    places = [*roots, *_editable_roots(package)] if roots else []
    return [root for root in places if (root / package).is_dir() or (root / f"{package}.py").is_file()]


def _first_found(name: str, roots: list[Path]) -> list[_Module]:
    """Takes the module from the first folder that has it, as Python would."""
    return next((found for root in roots if (found := list(_locate(name, root)))), [])


def _locate(name: str, root: Path) -> Iterator[_Module]:
    """Gives the files that importing `name` runs: each package on the way, and then the module."""
    parts = name.split(".")
    for depth in range(1, len(parts) + 1):
        base, dotted = root.joinpath(*parts[:depth]), ".".join(parts[:depth])
        if (base / "__init__.py").is_file():
            yield _Module(f"{dotted}.__init__", base / "__init__.py", root)
        elif base.with_suffix(".py").is_file():
            yield _Module(dotted, base.with_suffix(".py"), root)


@cache
def _editable_roots(package: str) -> tuple[Path, ...]:
    """Finds a user's package that is imported from its source, as its version says nothing of its edits."""
    spec = None if package in sys.stdlib_module_names else find_spec(package)
    places = (spec.submodule_search_locations or [str(spec.origin)] * spec.has_location) if spec else []
    return tuple(Path(place).parent for place in places if place and not is_installed(Path(place)))


def fingerprint_of(path: Path, module: str = "") -> Fingerprint:
    try:
        return fingerprint(module, path.read_bytes())
    except OSError as error:
        raise KilnError(f"{path}: {error.strerror}. Check `task` in config.yaml.") from error
    except SyntaxError as error:
        raise KilnError(f"{path}, line {error.lineno}: {error.msg}. Correct the code.") from error
