// What the user has chosen. It lives in the address, so it survives a reload, Back and a copied link.

import { element } from "page/dom.js";
import { start } from "page/source.js";

/**
 * For each name its new value, or what to add to its list or take from it.
 * @typedef {Record<string, string | number | string[] | null | {with?: string[], without?: string[]}>} Change
 */

const NOTHING = "#all"; // An empty address would bring the page's first view back.
const read = () => new URLSearchParams(location.hash === NOTHING ? "" : location.hash.slice(1) || start.view);
let choices = read();
let lastGesture = "";
let listener = () => {};

addEventListener("popstate", () => {
  choices = read();
  lastGesture = "";
  listener();
});

/** @param {() => void} draw */
export function onChange(draw) {
  listener = draw;
}

/** @param {string} name */
export function chosen(name) {
  return choices.get(name) ?? "";
}

/** @param {string} name */
export function allChosen(name) {
  return choices.getAll(name);
}

/**
 * @param {string} name
 * @param {number} fallback
 */
export function chosenNumber(name, fallback) {
  return chosen(name) && Number.isFinite(Number(chosen(name))) ? Number(chosen(name)) : fallback;
}

/**
 * @param {Change} changes
 * @param {string} gesture changes of one gesture, such as the letters of a word, are one step for Back
 */
export function change(changes, gesture = "") {
  for (const [name, value] of Object.entries(changes)) {
    const values = valuesAfter(name, value);
    choices.delete(name);
    for (const each of values) choices.append(name, String(each));
  }
  try {
    const address = String(choices) ? `#${choices}` : NOTHING;
    if (gesture && gesture === lastGesture) history.replaceState(null, "", address);
    else history.pushState(null, "", address);
  } catch {
    // A notebook's frame has no address of its own. The view then lasts as long as the frame.
  }
  lastGesture = gesture;
  listener();
}

/**
 * @param {string} name
 * @param {Change[string]} value
 */
function valuesAfter(name, value) {
  if (value === null || value === "") return [];
  if (typeof value !== "object" || Array.isArray(value)) return [value].flat();
  return new Set([...allChosen(name), ...(value.with ?? [])].filter((each) => !value.without?.includes(each)));
}

/**
 * @param {Change} changes what a click does
 * @param {(Node | string | false)[]} label
 */
export function button(changes, ...label) {
  return element("button", { type: "button", class: "link", "data-view": JSON.stringify(changes) }, label);
}

/**
 * @param {boolean} checked
 * @param {Change} changes what a click does
 * @param {(Node | string | false)[]} label
 */
export function checkbox(checked, changes, ...label) {
  const box = element("input", { type: "checkbox", checked, "data-view": JSON.stringify(changes) });
  return element("label", {}, box, " ", label);
}

/**
 * Whether the text has every word of the search for keys.
 * @param {string} text
 */
export function isSearched(text) {
  const words = chosen("keys").toLowerCase().split(/\s+/);
  return words.every((word) => text.toLowerCase().includes(word));
}
