// How did it go? The grid of charts, and the one that is enlarged.

import { Chart, chartOptions } from "page/chart.js";
import { arrange, byId, element, update } from "page/dom.js";
import { shownRuns } from "page/filter.js";
import { findingLine } from "page/findings.js";
import { counted } from "page/format.js";
import { store } from "page/runs.js";
import { button, change, chosen, isSearched } from "page/view.js";

/** @type {Map<string, Chart>} */
const charts = new Map();
const dialog = /** @type {HTMLDialogElement} */ (byId("large"));
let enlarged = "";

const close = () => change({ open: null, focus: null, at: null });
byId("close").addEventListener("click", close);
dialog.addEventListener("cancel", (event) => {
  event.preventDefault();
  close();
});

export function drawCharts() {
  const keys = new Set(shownRuns().flatMap((run) => run.keys));
  const found = store.sweep.charts.filter((chart) =>
    chart.keys.some((key) => keys.has(key) && isSearched(`${chart.title} ${key}`)),
  );
  const isAll = Boolean(chosen("monitors") || chosen("keys")) || found.every(({ isDiagnostic }) => isDiagnostic);
  const shown = found.filter(({ isDiagnostic }) => isAll || !isDiagnostic);
  const nodes = shown.map(({ title }) => {
    const chart = charts.get(title) ?? new Chart(title);
    charts.set(title, chart);
    return chart.node;
  });
  arrange(byId("charts"), nodes);
  update(
    byId("more-charts"),
    found.length > shown.length &&
      button({ monitors: 1 }, `Show ${counted(found.length - shown.length, "chart")} of timers and monitors`),
    chosen("monitors") && !chosen("keys") && button({ monitors: null }, "Hide the charts of timers and monitors"),
    !found.length && store.runs.length > 0 && element("span", { class: "quiet" }, "There is no curve to show."),
  );
  byId("weight").textContent = chartOptions().weight.toFixed(2);
  byId("unzoom").toggleAttribute("disabled", !(chosen("from") || chosen("to") || chosen("y")));
  drawEnlarged();
}

/** The controls move into the dialog with it, since nothing behind a dialog can be used. */
function drawEnlarged() {
  const chart = store.sweep.charts.find(({ title }) => title === chosen("open"));
  const run = store.runs.find(({ id }) => id === chosen("focus"));
  const findings = run?.findings.filter(
    ({ curve, step }) => curve && chart?.keys.includes(curve) && String(step ?? "") === chosen("at"),
  );
  update(byId("large-findings"), run && findings?.map((finding) => findingLine(run, finding, false)));
  const wanted = chart ? JSON.stringify([chart.title, chosen("focus"), chosen("at")]) : "";
  if (wanted === enlarged) return;
  enlarged = wanted;
  byId("large-chart").replaceChildren(...(chart ? [new Chart(chart.title, true).node] : []));
  const controls = byId("chart-controls");
  if (chart && !dialog.open) {
    byId("charts").style.marginTop = `${controls.offsetHeight}px`; // The page behind stays where it is.
    byId("large-controls").append(controls);
    dialog.showModal();
  } else if (!chart) {
    byId("charts").style.marginTop = "";
    byId("charts").before(controls);
    dialog.close();
  }
}
