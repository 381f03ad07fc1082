"""Draws docs/time-ratios.svg from the tables of docs/figures.md. It needs matplotlib.

python -m benchmarks.plot
"""

from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
SERIES = {
    "kpatch's patches, as written": ("Time ratio of written patches, median and worst", "#1b7837"),
    "every program_id cast": ("Time ratio, median and worst", "#b35806"),
}


def row(label: str) -> list[str]:
    """The three libraries' cells, in the first table that has this row."""
    line = next(line for line in (DOCS / "figures.md").read_text().splitlines() if line.startswith(f"| {label} |"))
    return [cell.strip() for cell in line.split("|")[2:5]]


def main() -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "kpatch"})
    figure, axes = plt.subplots(figsize=(7.5, 3), layout="constrained")
    for offset, (name, (label, colour)) in zip((-0.17, 0.17), SERIES.items(), strict=True):
        for index, cell in enumerate(row(label)):
            median, worst = map(float, cell.split(","))
            axes.plot([median, worst], [index + offset] * 2, color=colour, lw=3, label=None if index else name)
            axes.plot(median, index + offset, "o", color=colour)
            axes.annotate(f"{worst:.3f}", (worst, index + offset), (8, -3), textcoords="offset points", fontsize=9)
    axes.axvline(1.02, color="grey", ls=":", label="the 2% budget")
    axes.set_yticks(range(3), row("Every `program_id` cast"))
    axes.set(xlabel="time, patched over original: from the median (dot) to the worst", xlim=(0.97, 2.42))
    axes.invert_yaxis()
    axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "time-ratios.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
