"""The README's chart of speed against KL divergence, from compare.py's and accuracy.py's outputs.

python benchmarks/chart.py speed.json accuracy.json docs/images/speed.svg [--title TEXT]
"""

import argparse
import json
import statistics
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.ticker import FormatStrFormatter, NullFormatter

PANELS = {"single-stream": "Single stream", "16-streams": "16 streams", "prefill": "Prefill"}
PROGRAMS = {"native": ("Stoker", "#d9480f"), "llama": ("llama.cpp", "#495057")}


def draw_line(panel, program, speeds, divergences):
    """`speeds` has each variant's samples. Whiskers span them."""
    label, colour = PROGRAMS[program]
    names = [name for name in speeds if name.startswith(f"{program}-") and name in divergences]
    names.sort(key=divergences.get)
    medians = [statistics.median(speeds[name]) for name in names]
    below = [median - min(speeds[name]) for name, median in zip(names, medians, strict=True)]
    above = [max(speeds[name]) - median for name, median in zip(names, medians, strict=True)]
    places = [divergences[name] for name in names]
    panel.errorbar(places, medians, [below, above], marker="o", color=colour, label=label)
    for name, place in zip(names, places, strict=True):
        weights = name.partition("-")[2]
        text, lift = (weights.upper(), -13) if program == "llama" else (weights, 6)
        point = place, (min if lift < 0 else max)(speeds[name])
        panel.annotate(
            text, point, (0, lift), textcoords="offset points", ha="center", color=colour
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("speed", "accuracy", "chart"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--title", default="Speed against accuracy")
    arguments = parser.parse_args()
    samples = json.loads(arguments.speed.read_text())["samples"]
    divergences = json.loads(arguments.accuracy.read_text())["divergences"]

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "stoker", "font.size": 10})
    columns = [column for column in PANELS if any(column in row for row in samples.values())]
    figure, (panels,) = plt.subplots(
        1, len(columns), figsize=(9.5, 3.6), squeeze=False, layout="constrained"
    )
    for panel, column in zip(panels, columns, strict=True):
        speeds = {name: row[column] for name, row in samples.items() if column in row}
        for program in PROGRAMS:
            draw_line(panel, program, speeds, divergences)
        panel.margins(x=0.15, y=0.15)
        panel.set(title=PANELS[column], xscale="log", ylim=(0, None))
        panel.xaxis.set(major_formatter=FormatStrFormatter("%g"), minor_formatter=NullFormatter())
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("Tokens a second")
    panels[0].legend(frameon=False, loc="lower left")
    figure.supxlabel("KL divergence from float32: further left is more accurate", size=10)
    figure.suptitle(arguments.title)
    figure.savefig(arguments.chart, metadata={"Date": None})
    print(f"Wrote {arguments.chart}")


if __name__ == "__main__":
    main()
