// The dialogs that rename, tag, annotate and delete runs, through the public API.

import { call, pulse } from "./live.js";

const path = (id) => `/api/v1/runs/${encodeURIComponent(id)}`;
const fetchRun = async (id) => (await call(path(id))).json();

/** Opens a dialog once `prepare` has filled it. `prepare` gives the action that its form carries out. */
async function ask(dialog, prepare) {
  const [form, error] = [dialog.querySelector("form"), dialog.querySelector(".error")];
  const explain = (fault) => (error.textContent = fault.status ? fault.message : "The server is not answering.");
  error.textContent = "";
  const action = await prepare(form).catch((fault) => void explain(fault));
  form.onsubmit = (event) => {
    event.preventDefault();
    action?.().then(() => dialog.close(), explain).then(pulse);
  };
  dialog.querySelector("[data-close]").onclick = () => dialog.close();
  dialog.showModal();
}

function edit(id) {
  return ask(document.getElementById("edit"), async (form) => {
    form.reset();
    const run = await fetchRun(id);
    const fields = ["name", "project", "tags", "notes"].map((name) => form.elements[name]);
    for (const field of fields) field.value = field.name === "tags" ? run.tags.join("\n") : run[field.name];
    const before = fields.map((field) => field.value);
    const read = ({ name, value }) => (name === "tags" ? value.split("\n").map((tag) => tag.trim()).filter(Boolean) : value.trim() || null);
    return () => {
      // Only what was changed is sent, so that the job's own changes meanwhile are kept.
      const changed = fields.filter((field, at) => field.value !== before[at]);
      return call(path(id), { method: "PUT", body: JSON.stringify(Object.fromEntries(changed.map((field) => [field.name, read(field)]))) });
    };
  });
}

export function remove(ids, afterwards) {
  const alreadyGone = (fault) => (fault.status === 404 ? null : Promise.reject(fault));
  return ask(document.getElementById("delete"), async (form) => {
    const list = form.querySelector("ul");
    list.replaceChildren();
    for (const run of await Promise.all(ids.map((id) => fetchRun(id).catch(alreadyGone)))) {
      if (run) list.append(Object.assign(document.createElement("li"), { textContent: run.name }));
    }
    return async () => {
      for (const id of ids) await call(path(id), { method: "DELETE" }).catch(alreadyGone);
      return afterwards();
    };
  });
}

addEventListener("click", ({ target }) => {
  const button = target.closest("[data-edit]");
  if (button) edit(button.dataset.edit);
});
