"""Defines how sizes and times are stored."""

from collections.abc import Collection

from pydantic import BaseModel

from edgekiln.documents import Document
from edgekiln.errors import some


class Size(BaseModel):
    size_mb: float
    fp32_mb: float
    size_ratio: float


class Costs(Document):
    gates: dict[str, float]
    sizes: dict[str, Size]
    parts: dict[str, float] = {}  # The megabytes of all that the app carries, by what they are for.
    reasons: list[str]


_NOTICEABLE = 1.05


class Latency(BaseModel):
    latency_ms: float
    fp32_ms: float
    speedup: float
    # Each is the middle half of the rounds, from the first quartile to the third.
    latency_spread: tuple[float, float] | None = None
    speedup_spread: tuple[float, float] | None = None

    @property
    def is_faster(self) -> bool:
        return self.speedup >= _NOTICEABLE

    def shown(self) -> str:
        times = " ({:.3g} to {:.3g})".format(*self.latency_spread) if self.latency_spread else ""
        ratios = " ({:.2f} to {:.2f})".format(*self.speedup_spread) if self.speedup_spread else ""
        return f"{self.latency_ms:.3g} ms{times}, {self.speedup:.2f}x the speed of fp32{ratios}"


class Latencies(Document):
    cpu: str
    threads: int
    graphs: dict[str, dict[str, Latency]]  # By function; empty if the artifact cannot be timed here.

    def lines(self) -> list[str]:
        return [
            f"  {graph} {function}, on one thread: {each.shown()}"
            for graph, functions in self.graphs.items()
            for function, each in functions.items()
        ]

    def caveat(self, quantized: Collection[str]) -> str:
        """Gives a remark on speed for the verdict of a release, of which these graphs are quantized."""
        timed = {graph: functions.values() for graph, functions in self.graphs.items() if graph in quantized}
        slow = [graph for graph, each in timed.items() if each and not any(latency.is_faster for latency in each)]
        return f"{some(slow)} {'are' if slow[1:] else 'is'} no faster than fp32 on this CPU" if slow else ""


class Footprint(BaseModel):
    load_ms: float
    peak_mb: float

    def shown(self) -> str:
        return f"loads in {self.load_ms:.0f} ms, and takes up to {self.peak_mb:.0f} MB of memory"


class CallTimes(Document):
    """Holds the times of the artifact's calls during parity, perhaps beside other jobs."""

    sha256: str
    median_ms: dict[str, float]
    footprint: Footprint | None = None  # An artifact that is only emulated has none.

    def shown(self) -> str:
        return "; ".join(f"{function} {ms:.3g} ms" for function, ms in self.median_ms.items())


class DecodingLatency(Document):
    """Holds the times of decoding the evaluation samples, on as many threads as the measurement had."""

    cpu: str
    executed_by: str
    p50_ms: float
    p90_ms: float
    encoder_ms: float  # This and the next two are medians.
    first_token_ms: float
    step_ms: float

    def line(self, graph: str) -> str:
        encoder = f"encoder {self.encoder_ms:.3g} ms, " if self.encoder_ms else ""
        whole = f"p50 {self.p50_ms:.0f} ms, p90 {self.p90_ms:.0f} ms a sample"
        return f"  {graph}: {whole}; {encoder}{self.step_ms:.3g} ms a step ({self.executed_by})"
