"""The chart of a run: fastnn's speedup over the fastest peer."""

from pathlib import Path
from statistics import geometric_mean

from matplotlib.figure import Figure

from bench.harness.output import ROOT, get_cpu_name
from bench.harness.processes import Configuration
from bench.harness.report import Comparison

FASTER_COLOR, SLOWER_COLOR = "#2a78b5", "#d1603d"


def draw_chart(path: Path, config: Configuration, comparison: Comparison) -> None:
    speedups = next(iter(comparison.compute_speedups().values()), None)
    if speedups is None:
        return
    groups = comparison.split_by_group(speedups)
    heights = [len(ratios) for ratios in groups.values()]
    figure = Figure(figsize=(8, 1 + 0.24 * sum(heights) + 0.4 * len(heights)), layout="constrained")
    panels = figure.subplots(len(groups), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for panel, (group, ratios) in zip(panels, groups.items(), strict=True):
        labels, values = [name.removeprefix(group).strip() for name in ratios], [*ratios.values()]
        colors = [FASTER_COLOR if value >= 1 else SLOWER_COLOR for value in values]
        panel.bar_label(panel.barh(labels, values, color=colors), fmt="%.2fx", padding=3)
        panel.axvline(1, color="black", linewidth=0.8, linestyle="--")
        heading = f"{group}: geometric mean {geometric_mean(values):.2f}x"
        panel.set_title(heading, loc="left", fontsize="medium", fontweight="bold")
        panel.margins(x=0.1)
        panel.invert_yaxis()
        panel.spines[["top", "right"]].set_visible(False)
    panels[-1].set_xlabel("Speedup over the fastest peer (dashed: equal speed)")
    figure.suptitle(f"{config}, {get_cpu_name()}")
    figure.savefig(path, dpi=130)
    print(f"Wrote {path.relative_to(ROOT)}")
