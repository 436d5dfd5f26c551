"""Gets back earlier states of a project: its files from git, and large content by hash."""

import shutil
import subprocess
from pathlib import Path

from edgekiln.errors import KilnError, first_line
from edgekiln.store.atomic import remove
from edgekiln.store.cache import Cache, dvc_root
from edgekiln.store.keys.records import Content


def check_out(revision: str, scratch: Path) -> tuple[str, Path]:
    """Gives the commit's hash, and the project's folder in a clone under `scratch`."""
    root, prefix = _git("rev-parse", "--show-toplevel"), _git("rev-parse", "--show-prefix")
    commit = _git("rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}", about=revision)
    # As deep as the real one, so that an input such as ../runs/step_1.pt has a place inside `scratch`.
    clone = scratch.joinpath(*Path(root).parts[1:])
    _git("clone", "--quiet", "--shared", "--no-checkout", root, str(clone))
    _git("-C", str(clone), "checkout", "--quiet", "--detach", commit)
    if not (clone / prefix).is_dir():
        raise KilnError(f"{revision}: has no folder {prefix}. Name a commit that has the project.")
    return commit, clone / prefix


def _git(*arguments: str, about: str = ".") -> str:
    done = subprocess.run(["git", *arguments], capture_output=True, text=True)
    if done.returncode:
        raise KilnError(f"{about}: git says '{done.stderr.strip()}'. Name a commit of this project's repository.")
    return done.stdout.strip()


class Archive:
    """Finds a project's content wherever it may still be: in its cache, its working tree or its DVC remote."""

    def __init__(self, project: Path) -> None:
        self._project, self._dvc = project, dvc_root(project)
        self._cache = Cache(folder=Cache.of_project().folder.absolute())

    def provide(self, content: Content) -> bool:
        """Puts the content at its path, relative to the working directory."""
        path, current = Path(content.path), self._project / content.path
        if content.is_at(path) or self._restore(content):
            return True
        if content.is_at(current):
            path.parent.mkdir(parents=True, exist_ok=True)
            (shutil.copytree if current.is_dir() else shutil.copyfile)(current, path)
            return True
        return self.fetch(content) and self._restore(content)

    def fetch(self, content: Content) -> bool:
        """Gets what the cache lacks of the content from the remote, and says whether it then has all."""
        for _ in range(2):  # A folder's listing comes first, and names its files.
            if lacking := self._cache.lacking(content.md5):
                self._fetch(lacking)
        return not self._cache.lacking(content.md5)

    def _restore(self, content: Content) -> bool:
        remove(Path(content.path))
        if self._cache.restore(content.md5, Path(content.path)):
            return True
        remove(Path(content.path))
        return False

    def _fetch(self, hashes: list[str]) -> None:
        if self._dvc is None:
            return
        from dvc.config import NoRemoteError
        from dvc.exceptions import DvcException
        from dvc.repo import Repo
        from dvc_data.hashfile.hash_info import HashInfo

        for md5 in hashes:
            self._cache.discard_if_corrupt(md5)  # DVC would take it as already fetched.
        try:
            with Repo(str(self._dvc)) as repo:
                repo.cloud.pull([HashInfo("md5", md5) for md5 in hashes])
        except NoRemoteError:
            return
        except DvcException as error:
            raise KilnError(f"The DVC remote did not answer ({first_line(error)}). Check `dvc remote list`.") from error
