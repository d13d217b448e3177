// All else that is known of one run: how it ended, its values, where its time went, its model and its settings.

import { byId, element, table, update } from "page/dom.js";
import { shownRuns } from "page/filter.js";
import { number } from "page/format.js";
import { drawWhenNear } from "page/lazy.js";
import { scoreOf, store } from "page/runs.js";
import { detailsOf } from "page/source.js";
import { chosen } from "page/view.js";

let drawnFor = "";

drawWhenNear(byId("details"), { draw });

async function draw() {
  const run = store.runs.find(({ id }) => id === chosen("run")) ?? shownRuns()[0] ?? store.runs[0];
  const state = JSON.stringify([run?.version, store.sweep.runs]);
  if (state === drawnFor) return;
  update(byId("details"), run && parts(run, await detailsOf(run)));
  drawnFor = state;
}

/**
 * @param {Run} run
 * @param {Details} details
 */
function parts(run, { outcome, texts, budget, wall, model, config, environment }) {
  const options = store.runs.map(({ id, name }) => element("option", { value: id, selected: id === run.id }, name));
  /** @type {(title: string, header: string[], rows: (Node | string)[][]) => HTMLElement | false} */
  const part = (title, header, rows) =>
    rows.length > 0 && element("div", {}, element("h3", {}, title), table(header, rows));
  return [
    element(
      "h2",
      {},
      "Details",
      options.length > 1 && [" of ", element("select", { name: "run", "aria-label": "Run" }, options)],
    ),
    element(
      "div",
      {},
      outcome.map(([label, text]) => element("p", {}, element("span", { class: "quiet" }, `${label}: `), text)),
    ),
    element(
      "div",
      {},
      texts.map(([title, text]) =>
        element("details", {}, element("summary", {}, title), element("pre", { tabindex: 0 }, text)),
      ),
    ),
    element(
      "div",
      { class: "parts" },
      part("Last and best values", ["key", "last", "best, or both extremes"], valueRows(run)),
      part(`Where the time went: ${wall} in all`, [], budget.map(budgetRow)),
      part("Model", ["module", "parameters", "state"], model),
      part("Config", [], config),
      part("Environment", [], environment),
    ),
  ];
}

/** @param {Run} run */
function valueRows(run) {
  const scores = store.sweep.scores.filter(({ key }) => scoreOf(run, key, "last"));
  return scores.map(({ key, best }) => {
    /** @param {Which} which */
    const cell = (which) => {
      const score = scoreOf(run, key, which);
      const quiet = { class: "quiet" };
      const label = which !== "last" && element("span", quiet, `${which} `);
      return element(
        "span",
        {},
        score && [label, number(score.value), element("span", quiet, ` at ${number(score.step)} `)],
      );
    };
    return [key, cell("last"), element("span", {}, best ? cell(best) : [cell("lowest"), cell("highest")])];
  });
}

/** @param {Details["budget"][number]} part */
function budgetRow({ label, time, share, isWithin }) {
  const percent = `${(100 * share).toFixed(1)}%`;
  const bar = element("div", { class: "bar" }, element("div", { style: `width: ${percent}; max-width: 100%` }));
  return [element("span", { class: isWithin && "within" }, label), time, percent, bar];
}
