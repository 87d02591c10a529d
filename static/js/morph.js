// Brings a panel up to date in place, so that focus, scrolling, selections and drawn charts survive.

const keyOf = (node) => node.dataset?.key ?? (node.id || undefined);
const fillsItself = (node) => node.matches("[data-panel], [data-chart], time");

export function morph(element, html) {
  const template = document.createElement("template");
  template.innerHTML = html;
  morphChildren(element, template.content);
}

function morphChildren(old, fresh) {
  const keyed = new Map();
  const unkeyed = [];
  for (const node of old.childNodes) {
    if (keyOf(node) === undefined || keyed.has(keyOf(node))) unkeyed.push(node);
    else keyed.set(keyOf(node), node);
  }
  let place = 0;
  const wanted = [...fresh.childNodes].map((node) => {
    const key = keyOf(node);
    const match = key === undefined ? unkeyed[place++] : keyed.get(key);
    keyed.delete(key);
    if (match?.nodeName !== node.nodeName) return node;
    morphNode(match, node);
    return match;
  });
  const kept = new Set(wanted);
  for (const node of [...old.childNodes]) if (!kept.has(node)) node.remove();
  let next = old.firstChild;
  for (const node of wanted) {
    if (node === next) next = next.nextSibling;
    else if (node.isConnected && old.moveBefore) old.moveBefore(node, next); // This one keeps the focus.
    else old.insertBefore(node, next);
  }
}

function morphNode(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  if (old.matches("[data-chart]")) return;
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  if (!fillsItself(old)) morphChildren(old, fresh);
}
