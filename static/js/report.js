// A report's charts are in the file. They are drawn as they come into view, and zoom together.

import { draw } from "./plot.js";
import { showTimes } from "./times.js";

const charts = new Map([...document.querySelectorAll("[data-figure]")].map((canvas) => [canvas, JSON.parse(canvas.dataset.figure)]));
const zooms = {};

async function show(canvas) {
  const first = !canvas.firstElementChild;
  const chart = charts.get(canvas);
  const plot = await draw(canvas, chart);
  if (!plot) return;
  if (zooms[chart.axis]) await Plotly.relayout(plot, { "xaxis.range": [...zooms[chart.axis]] });
  if (!first) return;
  const zoom = (range) => {
    zooms[chart.axis] = range;
    for (const other of charts.keys()) if (other.firstElementChild && other.clientWidth) show(other);
  };
  plot.on("plotly_relayout", (changes) => "xaxis.range[0]" in changes && zoom([...plot.layout.xaxis.range]));
  plot.on("plotly_doubleclick", () => zoom(null));
}

const comingIntoView = new IntersectionObserver(
  (entries) => entries.forEach(({ target, isIntersecting }) => isIntersecting && show(target)),
  { rootMargin: "400px 0px" },
);
for (const canvas of charts.keys()) comingIntoView.observe(canvas);
addEventListener("beforeprint", () => [...charts.keys()].filter((canvas) => canvas.clientWidth).forEach(show));
showTimes(Number(document.querySelector("main").dataset.now), true);
