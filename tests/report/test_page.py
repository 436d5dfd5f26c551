"""results/report.html, as real Snakemake runs leave it."""

import html
import json
import os
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path

import pytest
import weeks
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
    assert page.text.index(
        "PASS apple in parity with its checkpoint, on 6 samples, run by edgekiln executor (emulated"
    ) < page.text.index("Artifacts")
    for shown in ("step_100.pt, step_200.pt", "none: emulated", "no known blocker", "This run built 15"):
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


MEASURING = """<script>
const box = element => element.getBoundingClientRect().toJSON(), all = query => [...document.querySelectorAll(query)];
document.title = JSON.stringify({
  page: [document.documentElement.scrollWidth, innerWidth],
  summary: box(document.querySelector("#summary")),
  verdict: getComputedStyle(document.querySelector("#summary b")).color,
  trends: all("svg.trend").map(svg => [box(svg), [...svg.querySelectorAll("circle")].map(box)]),
  text: document.body.innerText,
});
</script>"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium on PATH")
def test_in_a_browser_a_stopped_version_leads_the_page_with_its_trend_and_its_flips(tmp_path):
    project = weeks.project(tmp_path)
    for step, wrong in enumerate((range(6), range(3)), 1):
        weeks.train(project, step, wrong)
        project.build("results/release/app")
    weeks.train(project, 3, range(12))
    project.snakemake(fails=True)
    # The page allows no script, so the one that measures it runs in a copy.
    Path("copy.html").write_text(re.sub("<meta http-equiv.*", "", Path(REPORT).read_text()) + MEASURING)
    offline = "--disable-quic --disable-background-networking --disable-component-update --disable-sync --no-first-run"
    flags = ["--headless", "--disable-gpu", *offline.split(), f"--user-data-dir={tmp_path / 'profile'}"]
    flags += ["--no-sandbox"] if os.geteuid() == 0 else []
    for width in (1200, 500):
        dom = project.run(
            "chromium", *flags, f"--window-size={width},900", "--dump-dom", (tmp_path / "copy.html").as_uri()
        )
        seen = json.loads(html.unescape(re.search("<title>(.*)</title>", dom.stdout)[1]))
        assert seen["page"][0] <= seen["page"][1] and seen["summary"]["top"] < 100
        assert seen["verdict"] == "rgb(179, 38, 30)"
        (frame, (first, second, new)), _ = seen["trends"]
        assert frame["top"] < second["top"] < first["top"] < new["top"] < frame["bottom"] < 900
        assert "STOPPED\t0.7 (v2: 0.925)" in seen["text"] and "w3 w40\tnegative\tnegative\tneutral" in seen["text"]
        assert re.search(
            r"Worst samples.*\n.*\nline \d+\t.*\t\w+\t\w+ \(0\.\d+\)\t", seen["text"].replace("\n\n", "\n")
        )
