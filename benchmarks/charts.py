"""Draws the README's charts."""

from pathlib import Path

from benchmarks.case import ADS_ROWS
from benchmarks.suites.models import glue_removed


def linear_norm(report, path: Path):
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


def glue_shares(result):
    """Returns the glue removed by normfuse, and by each other rival that was timed."""
    times = result["times"]
    shares = {by: glue_removed(times, by) for by in ("max-autotune", "Liger") if by in times}
    (ours,) = (each["value"] for each in result["figures"] if each["name"] == "glue removed")
    return shares | {"normfuse": ours}


def models(report, path: Path):
    """The share of plain `torch.compile`'s time outside its matmuls that each model is spared."""
    from matplotlib.figure import Figure

    results, legend = report["results"], {}
    colours = {"max-autotune": "#616e7c", "Liger": "#1c7ed6", "normfuse": "#e8590c"}
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    axes = figure.subplots()
    for place, shares in enumerate(map(glue_shares, results)):
        for index, (name, share) in enumerate(shares.items()):
            middle = place + 0.8 * ((index + 0.5) / len(shares) - 0.5)
            legend[name] = axes.bar(middle, 100 * share, 0.75 / len(shares), color=colours[name])
        axes.bar_label(legend["normfuse"], [f"{shares['normfuse']:.0%}"], fontsize=8)
    labels = [f"{result['name']}\n{result['group']}" for result in results]
    axes.set_xticks(range(len(results)), labels, fontsize=7)
    axes.set_ylabel("% of torch.compile's time\noutside GEMMs and attention")
    axes.set_title(f"Glue removed from whole models on {report['gpu']}")
    axes.legend(legend.values(), legend, ncols=3, frameon=False, fontsize=8, loc="upper left")
    axes.margins(y=0.2)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=130)
