"""Turns results into a table and a chart."""

import json
import math
from itertools import groupby
from pathlib import Path

from benchmarks.case import ADS_ROWS

_PERCENTAGES = ("hidden", "gap closed", "time saved")


def _figure(name, value):
    return f"{value:.0%} {name}" if name in _PERCENTAGES else f"{value:.2f}{name}"


def figures(result):
    texts = []
    for figure in result["figures"]:
        if figure["value"] is not None:
            note = f" (misses {figure['target']:.2f})" if figure["met"] is False else ""
            texts.append(_figure(figure["name"], figure["value"]) + note)
    return ", ".join(texts)


def write(suite, report, folder: Path):
    (folder / f"{suite}.json").write_text(json.dumps(report, indent=1, ensure_ascii=False) + "\n")
    (folder / f"{suite}.md").write_text(markdown(suite, report))
    if suite == "linear_norm":
        chart(report, folder / "linear_norm.png")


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
        lines += ["", f"## {group}", "", f"| Case | Route | {' | '.join(names)} | Figures |"]
        lines.append("|---" * (len(names) + 3) + "|")
        for result in results:
            times = (result["times"].get(name, math.nan) for name in names)
            cells = ["" if math.isnan(time) else f"{time:.1f}" for time in times]
            route = result["route"].split(":")[0]
            lines.append(
                f"| {result['name']} | {route} | {' | '.join(cells)} | {figures(result)} |"
            )
    return "\n".join(lines) + "\n"


def chart(report, path: Path):
    """The ads shapes with LayerNorm, each contender's time over the bare GEMM's."""
    from matplotlib.figure import Figure

    results = [r for r in report["results"] if r["group"] == "ads" and r["name"].endswith("layer")]
    if not results:
        return
    series = {
        "unfused": ("cuBLAS + Inductor's norm", "#9aa5b1"),
        "Quack": ("cuBLAS + Quack's norm", "#616e7c"),
        "normfuse": ("normfuse", "#e8590c"),
    }
    figure = Figure(figsize=(8, 3.4), layout="constrained")
    axes = figure.subplots()
    for index, (name, (label, colour)) in enumerate(series.items()):
        if name in results[0]["times"]:
            heights = [result["times"][name] / result["times"]["cuBLAS"] for result in results]
            places = [place + 0.27 * (index - 1) for place in range(len(results))]
            bars = axes.bar(places, heights, 0.25, label=label, color=colour)
            axes.bar_label(
                bars, [f"{r['times'][name]:.0f}" for r in results], fontsize=8, padding=5
            )
    axes.axhline(1, color="black", linewidth=0.8, linestyle="--", label="cuBLAS alone", zorder=0)
    shapes = [result["name"].split()[0].partition("×")[2] for result in results]
    axes.set_xticks(range(len(results)), shapes)
    axes.set(
        xlabel=f"K×N, M = {ADS_ROWS}, bf16",
        ylabel="time over the bare GEMM (labels: µs)",
        ylim=(0, 2.5),
    )
    axes.set_title(f"Linear and LayerNorm on {report['gpu']}")
    axes.legend(ncols=4, frameon=False, fontsize=8, loc="upper center")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=130)
