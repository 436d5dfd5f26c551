"""Gives the rules what they ask of a release's history: `kiln.shipment.x`."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from edgekiln.config import paths
from edgekiln.errors import KilnError
from edgekiln.host.release.manifest import Manifest
from edgekiln.parity.measurement import Measurement
from edgekiln.pipeline.releases import ReleaseView
from edgekiln.release.deliver import is_delivered
from edgekiln.release.history.comparison import Comparison
from edgekiln.release.history.log import History
from edgekiln.release.history.shipping import App, ship
from edgekiln.release.history.version import Built, Version, content_id


class ShipmentView:
    def __init__(self, release: ReleaseView) -> None:
        self._release, self.app = release, App.of(release.copy_to, release.copy_as)
        self.comparison = Path(paths.COMPARISON.format(release=release.name))

    @cached_property
    def history(self) -> History:
        return History(self._release.name)

    @property
    def baseline(self) -> Path | None:
        """Gives the record to compare with. It stays the same once the candidate has shipped, so no job falls due."""
        shipped = self.history.baseline_for(self._candidate_id) if self.history.current else None
        return self.history.required(shipped) if shipped else None

    @property
    def held(self) -> Path:
        return self.history.required(str(self.history.current))

    @property
    def samples(self) -> dict[str, Any]:
        return {name: each.graph.model.evaluation_samples for name, each in self._release.graphs.items()}

    @property
    def files_that_tasks_read(self) -> dict[str, Any]:
        models = {each.graph.model.name: each.graph.model for each in self._release.graphs.values()}
        return {name: {"files": model.files, "media": model.evaluation_media} for name, model in models.items()}

    @property
    def asked(self) -> dict[str, Any]:
        """Says how each graph is given its samples."""
        return {
            name: {"task": each.task, "span": each.artifact.span, "truncate": each.artifact.graph.truncate}
            for name, each in self._release.graphs.items()
        }

    @property
    def regression(self) -> str | None:
        is_stopped = not self.history.is_held and self.history.stops(Comparison.load(self.comparison))
        return "the new version was stopped" if is_stopped else None

    @property
    def pending_shipment(self) -> str | None:
        shipped = self.history.current and self.history.version(self.history.current).folder
        if not (shipped and shipped.is_at(self._release.folder)):
            return f"{self.history.folder} does not have this version as the last"
        return self.pending_delivery

    @property
    def pending_delivery(self) -> str | None:
        if self.app is None or is_delivered(self._release.folder, self.app.folder, self.app.names):
            return None
        return f"{self._release.copy_to} does not hold this release"

    def catch_up(self) -> None:
        """Has the history agree with the release's folder before a build may replace that.

        It lags behind after a kill, and in a project whose release was built before there were histories.
        """
        with suppress(KilnError):  # Then the app never got it. The build goes on, and says what is in the way.
            history, folder = self.history, self._release.folder
            found = content_id(Built.in_folder(folder))
            if history.is_held or found == history.current:
                return
            last = Comparison.load(self.comparison) if self.comparison.exists() else None
            # Shipping begins with the version's record. Without that, git has checked out an earlier history.
            was_begun = last and (last.candidate.id, last.against) == (found, history.current)
            if last and was_begun and history.file_of(found).exists() and not history.stops(last):
                ship(history, last.candidate, folder, self.app)
            elif history.current is None:
                Manifest.of(folder).check_files(folder)
                ship(history, Version.of_folder(folder, is_whole=self._release.is_whole), folder, None)

    @property
    def _candidate_id(self) -> str | None:
        """Goes by the results that are on disk now. It is None until they are all there."""
        with suppress(KilnError):
            built = {
                name: Built(
                    self._release.graph_files[name], Measurement.load(each.measurement).signatures, each.graph.truncate
                )
                for name, each in self._release.graphs.items()
            }
            return content_id(built)
        return None
