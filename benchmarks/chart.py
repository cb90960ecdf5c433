"""The README's bar chart."""

import statistics

import matplotlib.pyplot as plt

PANELS = {"single-stream": "Single stream", "16-streams": "16 streams", "prefill": "Prefill"}


def draw_chart(samples, title, path):
    """`samples` is contender, then workload, then speeds. Whiskers span the samples."""
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "stoker", "font.size": 10})
    labels = list(samples)
    columns = [column for column in PANELS if column in samples[labels[0]]]
    figure, (panels,) = plt.subplots(
        1, len(columns), figsize=(9.5, 3), sharey=True, squeeze=False, layout="constrained"
    )
    colours = ["#d9480f" if label.startswith("Stoker") else "#adb5bd" for label in labels]
    for panel, column in zip(panels, columns, strict=True):
        runs = [samples[label][column] for label in labels]
        medians = [statistics.median(speeds) for speeds in runs]
        below = [median - min(speeds) for median, speeds in zip(medians, runs, strict=True)]
        above = [max(speeds) - median for median, speeds in zip(medians, runs, strict=True)]
        bars = panel.barh(labels, medians, color=colours, xerr=[below, above], ecolor="#495057")
        panel.bar_label(bars, fmt="%.0f", padding=3)
        panel.set(title=PANELS[column], xticks=[], xlim=(0, 1.2 * max(map(max, runs))))
        panel.spines[["top", "right", "bottom"]].set_visible(False)
        panel.tick_params(left=False)
    panels[0].invert_yaxis()
    figure.suptitle(title)
    figure.savefig(path, metadata={"Date": None})
