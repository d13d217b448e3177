// Users' text reaches the page only through these functions, and so always as text.

/** @typedef {Node | string | false | null | undefined} Child */

/**
 * @param {string} tag
 * @param {Record<string, string | number | boolean | null | undefined>} attributes one that is false is left out
 * @param {(Child | Child[])[]} children
 */
export function element(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== false && value != null) node.setAttribute(name, value === true ? "" : String(value));
  }
  for (const child of children.flat()) {
    if (child) node.append(child);
  }
  return node;
}

/** @param {string} id */
export function byId(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

/** @param {string} colour */
export function swatch(colour) {
  const node = element("span", { class: "swatch" });
  node.style.backgroundColor = colour;
  return node;
}

/**
 * @param {string[]} header
 * @param {Child[][]} rows long text may wrap, and a number never does
 */
export function table(header, rows) {
  /** @param {Child} cell */
  const isLong = (cell) => typeof cell === "string" && cell.length > 28;
  const head =
    header.length > 0 &&
    element(
      "tr",
      {},
      header.map((name) => element("th", {}, name)),
    );
  const body = rows.map((row) =>
    element(
      "tr",
      {},
      row.map((cell) => element("td", { class: isLong(cell) && "text" }, cell)),
    ),
  );
  return element("div", { class: "scroll", tabindex: 0 }, element("table", {}, head, body));
}

/**
 * Gives `parent` these children by changing only what differs. So the focus, a selection, an open menu and the place
 * of a scroll bar all survive an update.
 * @param {Element} parent
 * @param {(Child | Child[])[]} children
 */
export function update(parent, ...children) {
  updateChildren(parent, element("div", {}, ...children));
}

/**
 * @param {Element} old
 * @param {Element} fresh
 */
function updateChildren(old, fresh) {
  const wanted = [...fresh.childNodes];
  const present = [...old.childNodes];
  for (const surplus of present.slice(wanted.length)) surplus.remove();
  for (const [index, node] of wanted.entries()) {
    const twin = present[index];
    if (!twin) old.append(node);
    else if (twin instanceof Element && node instanceof Element && twin.tagName === node.tagName)
      updateElement(twin, node);
    else if (!twin.isEqualNode(node)) twin.replaceWith(node);
  }
}

/**
 * @param {Element} old
 * @param {Element} fresh
 */
function updateElement(old, fresh) {
  for (const name of old.getAttributeNames()) {
    if (name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  // A click changes these without their attributes.
  if (old instanceof HTMLInputElement) old.checked = fresh.hasAttribute("checked");
  if (old instanceof HTMLOptionElement) old.selected = fresh.hasAttribute("selected");
  updateChildren(old, fresh);
}

/**
 * Makes these very nodes the children. One that is in its place isn't touched, so a video in it plays on.
 * @param {Element} parent
 * @param {Element[]} nodes
 */
export function arrange(parent, nodes) {
  const wanted = new Set(nodes);
  for (const child of [...parent.children]) {
    if (!wanted.has(child)) child.remove();
  }
  let next = parent.firstElementChild;
  for (const node of nodes) {
    if (node === next) next = next.nextElementSibling;
    else parent.insertBefore(node, next);
  }
}
