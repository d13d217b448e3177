// Starts the page. The runs and the view are all of its state, and each change of either draws what depends on them.

import "page/details.js";
import { drawCharts } from "page/charts.js";
import { byId } from "page/dom.js";
import { drawFindings } from "page/findings.js";
import { counted } from "page/format.js";
import { redrawNear } from "page/lazy.js";
import { drawMedia } from "page/media.js";
import { store, take } from "page/runs.js";
import { poll, start } from "page/source.js";
import { drawTable } from "page/table.js";
import { change, chosen, onChange } from "page/view.js";

const MILLISECONDS_BETWEEN_POLLS = 500;
/** @type {Record<string, import("page/view.js").Change>} A zoom is in the units of its axis. */
const RESETS = { x: { from: null, to: null, y: null }, log: { y: null } };

function draw() {
  document.title = byId("title").textContent =
    store.runs.length === 1 ? store.runs[0].name : counted(store.runs.length, "run");
  for (const control of document.querySelectorAll(".controls [name]"))
    showChoice(/** @type {HTMLInputElement} */ (control));
  drawFindings();
  drawTable();
  drawCharts();
  drawMedia();
  redrawNear();
}

/** @param {HTMLInputElement} control */
function showChoice(control) {
  const value = chosen(control.name);
  if (control.type === "checkbox") control.checked = Boolean(value);
  else if (control.type === "range") control.value = value || "0";
  // A number that is half typed reads as empty, and must not be wiped.
  else if (control.value !== value) control.value = value;
}

document.addEventListener("input", ({ target }) => {
  const control = /** @type {HTMLInputElement} */ (target);
  if (!control.name) return;
  const value = control.type === "checkbox" ? (control.checked ? 1 : null) : control.value;
  const isContinuous = ["search", "number", "range"].includes(control.type);
  change({ [control.name]: value, ...RESETS[control.name] }, isContinuous ? control.name : "");
});

document.addEventListener("click", ({ target }) => {
  const clicked = /** @type {HTMLElement} */ (target);
  for (const menu of document.querySelectorAll(".menu[open]")) menu.toggleAttribute("open", menu.contains(clicked));
  const { view, go } = /** @type {HTMLElement | null} */ (clicked.closest("[data-view], [data-go]"))?.dataset ?? {};
  if (view) change(JSON.parse(view));
  if (go) {
    byId(go).tabIndex = -1;
    byId(go).focus({ preventScroll: true });
    byId(go).scrollIntoView();
  }
});

document.addEventListener("keydown", ({ key }) => {
  const menu = key === "Escape" ? document.querySelector(".menu[open]") : null;
  menu?.removeAttribute("open");
  menu?.querySelector("summary")?.focus();
});

/** @param {string} text */
function sayFreshness(text) {
  if (byId("freshness").textContent !== text) byId("freshness").textContent = text;
}

/** @param {number} milliseconds */
const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/** A tab that is out of sight asks for nothing. */
async function follow() {
  let cursor = "";
  let lastAnswer = new Date();
  let isLost = false;
  for (;;) {
    if (!document.hidden || !cursor) {
      const update = await poll(cursor).catch(() => null);
      if (update) {
        cursor = update.cursor;
        lastAnswer = new Date();
        if (take(update) || isLost) draw();
      }
      isLost = !update;
      sayFreshness(
        isLost ? `The server hasn't answered since ${lastAnswer.toLocaleTimeString()}. Trying again.` : "Live",
      );
      byId("freshness").className = isLost ? "bad" : "quiet";
    }
    await sleep(store.reading && !isLost ? 100 : MILLISECONDS_BETWEEN_POLLS);
  }
}

onChange(draw);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
if (start.saved) {
  const time = new Date(1000 * start.saved.time).toLocaleString([], { dateStyle: "medium", timeStyle: "long" });
  sayFreshness(`Saved on ${time}`);
  take(await poll(""));
  draw();
} else {
  follow();
}
