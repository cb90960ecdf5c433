"""A study as a picture: the distribution of time to first token, and the hit rates."""

import math
from collections.abc import Mapping
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import pypdfium2
from reportlab.graphics import renderPDF, renderSVG
from reportlab.graphics.charts.barcharts import VerticalBarChart
from reportlab.graphics.charts.legends import LineLegend
from reportlab.graphics.charts.lineplots import LinePlot
from reportlab.graphics.charts.textlabels import Label
from reportlab.graphics.shapes import Drawing, Line, Rect
from reportlab.lib import colors

from stoker.protocol.errors import StokerError, first_line
from stoker.tools.simulate.study import Study, title

# Lengths are points, from the bottom left corner.
_WIDTH, _HEIGHT = 684, 245
_LATENCY_BOX = {"x": 50, "y": 40, "width": 345, "height": 172}
_HITS_BOX = {"x": 450, "y": 40, "width": 225, "height": 172}
_PIXELS_PER_POINT = 2
_FONT = {"fontName": "Helvetica", "fontSize": 10}
_PALETTE = "#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd"
_SHORTEST_SECONDS = 1e-9  # zero has no place on a logarithmic axis


def save_plot(study: Study, path: Path) -> None:
    """The suffix gives the format. With none, `.png` is added."""
    drawing = _draw(study)
    path = path if path.suffix else Path(f"{path}.png")
    try:
        if path.suffix.lower() == ".svg":
            path.write_text(_svg(drawing, title(study)), encoding="utf-8")
        elif path.suffix.lower() == ".pdf":
            path.write_bytes(renderPDF.drawToString(drawing))
        else:
            # ReportLab's own rasteriser needs Cairo from the system.
            with pypdfium2.PdfDocument(renderPDF.drawToString(drawing)) as document:
                document[0].render(scale=_PIXELS_PER_POINT).to_pil().save(path)
    except (OSError, ValueError) as error:
        raise StokerError(f"cannot write {path}: {first_line(error)}") from None


def _svg(drawing: Drawing, name: str) -> str:
    """ReportLab leaves dots as the title and the description, which a browser would show."""
    return str(renderSVG.drawToString(drawing)).replace(">...<", f">{name}<")


def _draw(study: Study) -> Drawing:
    drawing = Drawing(_WIDTH, _HEIGHT)
    drawing.add(Rect(0, 0, _WIDTH, _HEIGHT, fillColor=colors.white, strokeColor=None))
    palette = dict(zip(study.outcomes, cycle(map(colors.HexColor, _PALETTE))))
    _add_latencies(drawing, study, palette)
    _add_hit_rates(drawing, study, palette)
    _add_text(drawing, title(study), x=_WIDTH / 2, y=_HEIGHT - 14, fontSize=12)
    return drawing


def _add_latencies(drawing: Drawing, study: Study, palette: Mapping[str, colors.Color]) -> None:
    ranks = np.linspace(0, 100, 401)
    seconds = [np.percentile(each.ttft_seconds, ranks) for each in study.outcomes.values()]
    powers = np.log10(np.maximum(seconds, _SHORTEST_SECONDS))
    first = math.floor(powers.min())
    last = max(math.ceil(powers.max()), first + 1)
    curves = [list(zip(row.tolist(), ranks.tolist(), strict=True)) for row in powers]
    chart = _set(LinePlot(), data=curves, **_LATENCY_BOX)
    for number, colour in enumerate(palette.values()):
        _set(chart.lines[number], strokeColor=colour, strokeWidth=1.5)
    _set(chart.xValueAxis, valueMin=first, valueMax=last, valueStep=1)
    chart.xValueAxis.labelTextFormat = lambda power: f"{10.0**power:g}"
    _set(chart.yValueAxis, valueMin=0, valueMax=100, valueStep=20)
    for axis in (chart.xValueAxis, chart.yValueAxis):
        _set(axis, visibleGrid=True, gridStrokeColor=colors.gainsboro)
        _set(axis.labels, **_FONT)
    drawing.add(chart)

    pairs = [(colour, policy) for policy, colour in palette.items()]
    legend = _set(LineLegend(), colorNamePairs=pairs, columnMaximum=len(pairs), deltay=13, **_FONT)
    corner = {"x": chart.x + chart.width - 4, "y": chart.y + 6, "boxAnchor": "se"}
    drawing.add(_set(legend, alignment="right", strokeWidth=1.5, dx=16, dxTextSpace=5, **corner))
    _add_text(drawing, "Time to first token (s)", x=chart.x + chart.width / 2, y=12)
    _add_text(drawing, "Requests (%)", x=chart.x - 35, y=chart.y + chart.height / 2, angle=90)


def _add_hit_rates(drawing: Drawing, study: Study, palette: Mapping[str, colors.Color]) -> None:
    rates = [100 * each.hit_tokens / study.num_prompt_tokens for each in study.outcomes.values()]
    pooled = 100 * study.pooled_hit_rate
    top = 1.3 * max(pooled, *rates) + 1
    chart = _set(VerticalBarChart(), data=[rates], barLabelFormat="%.1f", **_HITS_BOX)
    for number, colour in enumerate(palette.values()):
        _set(chart.bars[0, number], fillColor=colour, strokeColor=None)
    chart.categoryAxis.categoryNames = list(palette)
    _set(chart.valueAxis, valueMin=0, valueMax=top)
    for labels in (chart.categoryAxis.labels, chart.valueAxis.labels, chart.barLabels):
        _set(labels, **_FONT)
    _set(chart.barLabels, nudge=8, boxFillColor=colors.white)

    level, right = chart.y + chart.height * pooled / top, chart.x + chart.width
    drawing.add(Line(chart.x, level, right, level, strokeColor=colors.grey, strokeDashArray=[5, 3]))
    drawing.add(chart)
    _add_text(drawing, "one pooled cache", x=right, y=level + 3, boxAnchor="se")
    middle = chart.y + chart.height / 2
    _add_text(drawing, "Prompt tokens cached (%)", x=chart.x - 35, y=middle, angle=90)


def _add_text(drawing: Drawing, text: str, **placement: Any) -> None:
    label = _set(Label(), **{**_FONT, **placement})
    label.setText(text)
    drawing.add(label)


def _set(widget: Any, **attributes: Any) -> Any:
    """ReportLab's widgets take their settings only as attributes."""
    for name, value in attributes.items():
        setattr(widget, name, value)
    return widget
