"""Plotly figures as plain dicts, for pages and reports. Colours are the stylesheet's variables."""

from stepwatch.figures.canvas import Chart
from stepwatch.figures.catalog import CHARTS, draw
from stepwatch.figures.viewport import Axis, Viewport, Zoom

__all__ = ["CHARTS", "Axis", "Chart", "Viewport", "Zoom", "draw"]
