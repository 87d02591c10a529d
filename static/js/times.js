// Times are sent as Unix seconds and worded here, in the reader's zone.

const MONTHS = "Jan Feb Mar Apr May Jun Jul Aug Sep Oct Nov Dec".split(" ");

export function age(seconds) {
  const units = [[86400, "d"], [3600, "h"], [60, "min"]];
  const [length, unit] = units.find(([each]) => seconds >= each) ?? [1, "s"];
  return `${Math.floor(Math.max(seconds, 0) / length)} ${unit}`;
}

// Not toLocaleString, whose first call holds up the first charts while it loads its tables.
function moment(seconds, withYear) {
  const date = new Date(seconds * 1000);
  const year = withYear || date.getFullYear() !== new Date().getFullYear() ? `, ${date.getFullYear()}` : "";
  const clock = [date.getHours(), date.getMinutes()].map((part) => String(part).padStart(2, "0")).join(":");
  return Number.isNaN(date.getTime()) ? "–" : `${MONTHS[date.getMonth()]} ${date.getDate()}${year}, ${clock}`;
}

/** `now` is by the server's clock. */
export function showTimes(now, withYear = false) {
  for (const element of document.querySelectorAll("time")) {
    const { at, ago } = element.dataset;
    const words = at ? moment(at, withYear) : now - ago < 5 ? "just now" : `${age(now - ago)} ago`;
    if (element.textContent !== words) element.textContent = words;
  }
}
