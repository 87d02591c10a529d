// Times are sent as Unix seconds and worded here, in the reader's zone.

export function age(seconds) {
  const units = [[86400, "d"], [3600, "h"], [60, "min"]];
  const [length, unit] = units.find(([each]) => seconds >= each) ?? [1, "s"];
  return `${Math.floor(Math.max(seconds, 0) / length)} ${unit}`;
}

function moment(seconds, withYear) {
  const date = new Date(seconds * 1000);
  const year = withYear || date.getFullYear() !== new Date().getFullYear() ? "numeric" : undefined;
  return date.toLocaleString("en", { year, month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", hourCycle: "h23" });
}

/** `now` is by the server's clock. */
export function showTimes(now, withYear = false) {
  for (const element of document.querySelectorAll("time")) {
    const { at, ago } = element.dataset;
    const words = at ? moment(at, withYear) : now - ago < 5 ? "just now" : `${age(now - ago)} ago`;
    if (element.textContent !== words) element.textContent = words;
  }
}
