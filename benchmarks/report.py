"""Turns results into tables."""

import json
import math
from itertools import groupby
from pathlib import Path

from benchmarks import charts

_PERCENTAGES = ("hidden", "gap closed", "time saved", "glue removed", "of the bandwidth")


def _figure(name, value):
    return f"{value:.0%} {name}" if name in _PERCENTAGES else f"{value:.2f}{name}"


def figures(result):
    texts = []
    for figure in result["figures"]:
        if figure["value"] is not None:
            note = f" (misses {figure['target']:.2f})" if figure["met"] is False else ""
            texts.append(_figure(figure["name"], figure["value"]) + note)
    return ", ".join(texts)


def line(result):
    return (
        f"{result['group']}: {result['name']}: {result['times']['normfuse']} µs, {figures(result)}"
    )


def write(suite, report, folder: Path):
    if suite == "tilings":  # It is data for the tests, and too wide for a table.
        lines = (
            json.dumps([r["group"], json.loads(r["route"]), r["times"]]) for r in report["results"]
        )
        (folder / f"{report['gpu'].split()[1]}.jsonl").write_text("\n".join(lines) + "\n")
        return
    (folder / f"{suite}.json").write_text(json.dumps(report, indent=1, ensure_ascii=False) + "\n")
    (folder / f"{suite}.md").write_text(markdown(suite, report))
    if suite == "linear_norm":
        charts.linear_norm(report, folder / "linear_norm.png")
    elif suite == "models":
        charts.models(report, folder / "models.png")


def _row(*cells):
    return f"| {' | '.join(cells)} |"


def markdown(suite, report):
    lines = [
        f"# Benchmark: {suite}",
        "",
        report["environment"] + ". Times in µs.",
    ]
    if seconds := report.get("first_call_seconds"):
        lines.append(f"A first call on a cold cache takes {seconds} s.")
    for group, members in groupby(report["results"], key=lambda result: result["group"]):
        results = list(members)
        names = list(dict.fromkeys(name for result in results for name in result["times"]))
        lines += ["", f"## {group}", "", _row("Case", "Route", *names, "Figures")]
        lines.append("|---" * (len(names) + 3) + "|")
        for result in results:
            times = (result["times"].get(name, math.nan) for name in names)
            cells = ["" if math.isnan(time) else f"{time:.1f}" for time in times]
            route = result["route"].split(":")[0]
            lines.append(_row(result["name"], route, *cells, figures(result)))
    if first_calls := report.get("first_calls"):
        lines += ["", "## The first call, with empty caches", ""]
        lines += ["| Case | normfuse, s | torch.compile, s | Ratio |", "|---|---|---|---|"]
        for name, seconds in first_calls.items():
            ours, theirs = seconds["normfuse"], seconds["torch.compile"]
            lines.append(f"| {name} | {ours} | {theirs} | {ours / theirs:.2f} |")
    return "\n".join(lines) + "\n"
