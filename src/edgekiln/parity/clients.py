"""Defines the result of holding a client library against the Python host."""

from edgekiln.documents import Document

_SHOWN = 3


class ClientCheck(Document):
    client: str
    samples: int
    failures: list[str]

    @property
    def reasons(self) -> list[str]:
        shown = [f"the {self.client} library differs from the host: {each}" for each in self.failures[:_SHOWN]]
        more = len(self.failures) - _SHOWN
        return shown + [f"the {self.client} library differs on {more} more inputs"] * (more > 0)

    @property
    def remark(self) -> str:
        return f"the {self.client} library gave the host's answers on {self.samples} samples, on a desktop JVM"
