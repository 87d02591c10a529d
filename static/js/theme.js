// Not a module: it must run before the first paint, or a chosen theme would flash.
(() => {
  const root = document.documentElement;
  const KEY = "stepwatch-theme";
  try {
    if (localStorage[KEY]) root.dataset.theme = localStorage[KEY];
  } catch {} // Storage may be blocked.

  addEventListener("click", (event) => {
    if (!event.target.closest("#theme")) return;
    const dark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
    root.dataset.theme = dark ? "light" : "dark";
    dispatchEvent(new Event("themechange"));
    try {
      localStorage[KEY] = root.dataset.theme;
    } catch {}
  });
})();
