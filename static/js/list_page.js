// The run list. The selection is in the URL too, so it survives paging, filters and reloads.

import "./panels.js";
import { remove } from "./editing.js";
import { start } from "./live.js";
import { change, only, root, view } from "./view.js";

// MLflow's client prints links of this form.
const mlflowRun = /^#\/experiments\/[^/]*\/runs\/([\w.-]+)/.exec(location.hash)?.[1];

const selection = document.getElementById("selection");
const compare = document.getElementById("compare");
const picked = () => view().getAll("run");

function showSelection() {
  const [ids, most] = [picked(), Number(selection.dataset.most)];
  for (const box of document.querySelectorAll("[data-pick]")) box.checked = ids.includes(box.dataset.pick);
  selection.hidden = !ids.length;
  selection.firstElementChild.textContent = `${ids.length} selected${ids.length > most ? `; up to ${most} can be compared` : ""}`;
  compare.disabled = ids.length < 2 || ids.length > most;
}

addEventListener("change", ({ target: { dataset, checked } }) => {
  if (dataset.pick) change({ run: [...picked().filter((id) => id !== dataset.pick), checked && dataset.pick] });
});
compare.addEventListener("click", () => location.assign(`${root}/compare?${only(["run"])}`));
document.getElementById("delete-selected")?.addEventListener("click", () => remove(picked(), () => change({ run: "" })));
addEventListener("viewchange", showSelection);
addEventListener("rendered", showSelection);

if (mlflowRun) location.replace(`${root}/runs/${mlflowRun}`);
else {
  showSelection();
  start();
}
