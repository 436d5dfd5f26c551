"""results/report.html, as real Snakemake runs leave it."""

import re
from html.parser import HTMLParser
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from edgekiln.report import plots

REPORT = "results/report.html"
HOSTILE = '<script>alert("w1")</script> <img src=x> & {{ 7 * 7 }}'


class Page(HTMLParser):
    def __init__(self):
        super().__init__()
        self.tags, self.attributes, self._parts = [], set(), []
        self.feed(Path(REPORT).read_text())
        self.text = re.sub(r"\s+", " ", " ".join(self._parts))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= dict(attributes).keys()

    def handle_data(self, data):
        self._parts.append(data)


def test_a_pass(built):
    page = Page()
    assert page.text.index("PASS apple 6 samples, run by edgekiln executor (emulated") < page.text.index("Artifacts")
    for shown in ("step_100.pt, step_200.pt", "none: emulated", "no known blocker", "This run built 14"):
        assert shown in page.text
    assert page.tags.count("svg") == 1
    assert built.git("status", "--porcelain") == ""


def test_a_fail_with_hostile_text_and_then_a_job_that_fails(built):
    built.set("graphs.encoder_static", {"model": "tiny", "buckets": [8, 16], "norm_scaling": False, "truncate": True})
    built.write("data/evaluation.txt", HOSTILE)
    built.snakemake(REPORT, fails=True)
    page = Page()
    for shown in ("FAIL apple", "diverges is precision", HOSTILE, "pass then, fail now; other artifacts"):
        assert shown in page.text
    assert not {"script", "img", "link"} & set(page.tags)
    assert not {"src", "href"} & page.attributes

    built.write("data/calibration.txt", "")
    built.snakemake(fails=True)
    assert "ERROR data/calibration.txt: holds no samples" in Page().text
    assert "NOT JUDGED apple" in Page().text


@given(st.lists(st.none() | st.floats(1e-12, 1e12), min_size=1), st.none() | st.floats(1e-6, 1e5))
def test_every_point_is_inside_the_frame_and_larger_is_higher(values, limit):
    plot = plots.plot(dict(enumerate(values)), limit, set())
    assert all(plots.LEFT <= p.x <= plots.RIGHT and plots.TOP <= p.y <= plots.BOTTOM for p in plot.points)
    heights = [point.y for point in sorted(plot.points, key=lambda point: point.value or float("inf"))]
    assert heights == sorted(heights, reverse=True)
