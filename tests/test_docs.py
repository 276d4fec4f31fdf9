"""The manual's links lead somewhere, and its tables say what the stored results do."""

import json
import re

import pytest

from benchmarks import charts, report
from tests.support.harness import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RESULTS = sorted((ROOT / "docs/benchmarks").glob("*.json"))


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    def is_broken(link):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        return not target.exists() or bool(anchor and anchor not in anchors_of(target))

    links = re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose_of(page))
    assert not list(filter(is_broken, links))


@pytest.mark.parametrize("path", RESULTS, ids=lambda path: path.stem)
def test_a_table_is_that_of_its_results(path):
    table = report.markdown(path.stem, json.loads(path.read_text(encoding="utf-8")))
    assert table == path.with_suffix(".md").read_text(encoding="utf-8")


def test_the_models_chart_gives_each_rival_its_share_of_the_glue():
    times = {"torch.compile": 100, "matmul": 80, "max-autotune": 95, "Liger": 110, "normfuse": 90}
    result = {"times": times, "figures": [{"name": "glue removed", "value": 0.5}]}
    assert charts.glue_shares(result) == {"max-autotune": 0.25, "Liger": -0.5, "normfuse": 0.5}
