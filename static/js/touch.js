// Zoom by touch: a sideways drag picks a range, and a pinch widens or narrows it. Up and down is the page's.

const LEAST_DRAG_PX = 16;

/** `zoom([low, high])` gets shares of the plot's width. They lie outside 0 to 1 to zoom out. */
export function zoomByTouch(plot, zoom) {
  const fingers = new Map();
  const band = Object.assign(document.createElement("div"), { className: "band" });
  let area = null;
  const shareAt = (event) => (event.clientX - area.left) / area.width;
  const within = (share) => Math.min(Math.max(share, 0), 1);

  function picked() {
    const [one, other] = fingers.values();
    const least = LEAST_DRAG_PX / area.width;
    if (!other) {
      const [low, high] = [one.from, one.to].map(within).sort((a, b) => a - b);
      return high - low < least ? null : [low, high];
    }
    // What was under each finger ends up under it again.
    const [before, now] = [other.from - one.from, other.to - one.to];
    if (before * now <= 0 || Math.min(Math.abs(before), Math.abs(now), Math.abs(now - before)) < least) return null;
    return [0, 1].map((end) => one.from + ((end - one.to) * before) / now);
  }

  function end(event) {
    if (!fingers.has(event.pointerId)) return;
    const shares = event.type === "pointerup" && picked();
    fingers.clear();
    band.remove();
    if (shares) zoom(shares);
  }

  // Plotly would keep the page from scrolling, and count a tap twice. It still gets the tap as a click.
  plot.addEventListener("touchstart", (event) => event.stopPropagation(), { capture: true, passive: true });
  plot.addEventListener("pointerdown", (event) => {
    area = plot.querySelector(".nsewdrag")?.getBoundingClientRect();
    if (area && event.pointerType === "touch") fingers.set(event.pointerId, { from: shareAt(event), to: shareAt(event) });
  });
  plot.addEventListener("pointermove", (event) => {
    if (!fingers.has(event.pointerId)) return;
    fingers.get(event.pointerId).to = shareAt(event);
    const [low, high] = (picked() ?? [0, 0]).map(within);
    band.style.left = `${area.left - plot.getBoundingClientRect().left + low * area.width}px`;
    band.style.width = `${(high - low) * area.width}px`;
    plot.append(band);
  });
  plot.addEventListener("pointerup", end);
  plot.addEventListener("pointercancel", end);
}
