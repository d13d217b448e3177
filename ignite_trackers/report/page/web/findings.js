// Did anything go wrong? How the runs ended, and what was found in them.

import { byId, element, update } from "page/dom.js";
import { filteredRuns } from "page/filter.js";
import { counted, number } from "page/format.js";
import { store } from "page/runs.js";
import { button, chosen } from "page/view.js";

const FIRST_FEW = 4;
const BAD_ENDINGS = ["failed", "killed", "interrupted"];

export function drawFindings() {
  const runs = filteredRuns();
  const found = runs.flatMap((run) => run.findings.map((finding) => ({ run, finding })));
  const isEnding = (/** @type {Finding} */ { kind }) => Number(BAD_ENDINGS.includes(kind));
  if (runs.length > 1) found.sort((a, b) => isEnding(b.finding) - isEnding(a.finding));
  const notes = [...store.notices, ...runs.flatMap((run) => run.notes)];
  const isAll = Boolean(chosen("findings"));
  const more = Math.max(found.length - FIRST_FEW, 0) + Math.max(notes.length - FIRST_FEW, 0);
  const end = isAll ? undefined : FIRST_FEW;
  update(
    byId("findings"),
    element(
      "p",
      { class: "tally" },
      tally(runs),
      element("span", { class: found.length > 0 && "bad" }, verdict(runs, found.length)),
    ),
    found.slice(0, end).map(({ run, finding }) => findingLine(run, finding, true)),
    notes.slice(0, end).map((note) => element("p", { class: "quiet" }, note)),
    more > 0 &&
      element("p", {}, button({ findings: isAll ? null : "all" }, isAll ? "Show fewer" : `Show ${number(more)} more`)),
  );
}

/** @param {Run[]} runs */
function tally(runs) {
  const statuses = [...new Set(runs.map((run) => run.status))].sort();
  return statuses.map((status) => {
    const count = runs.filter((run) => run.status === status).length;
    const words = status === "unknown" ? "with no word of how it ended" : status;
    const text =
      store.runs.length > 1 ? `${number(count)} ${words.replace(" it ", count > 1 ? " they " : " it ")}` : words;
    const step = store.runs.length === 1 && runs[0].step !== null ? `, at step ${number(runs[0].step)}` : "";
    return element(
      "b",
      { class: status },
      `${status === "unknown" && store.runs.length === 1 ? "Stored " : ""}${text}${step}`,
    );
  });
}

/**
 * @param {Run[]} runs
 * @param {number} count
 */
function verdict(runs, count) {
  const filtered =
    runs.length < store.runs.length ? ` The filter hides ${counted(store.runs.length - runs.length, "run")}.` : "";
  if (store.reading) return `Still reading ${counted(store.reading, "run")}…${filtered}`;
  if (count || !runs.length) return `${count ? `${counted(count, "finding")}.` : ""}${filtered}`;
  const { allClear } = runs.find((run) => run.status === "unknown") ?? runs[0];
  return (runs.length > 1 ? allClear.replace("the run ", "the runs ") : allClear) + filtered;
}

/**
 * @param {Run} run
 * @param {Finding} finding
 * @param {boolean} withLinks
 */
export function findingLine(run, finding, withLinks) {
  const chart = store.sweep.charts.find(({ keys }) => finding.curve !== null && keys.includes(finding.curve));
  const whole = { x: null, from: null, to: null, y: null };
  const details = button({ run: run.id }, "Details");
  details.dataset.go = "details";
  return element(
    "p",
    { class: "finding" },
    store.runs.length > 1 && element("span", { class: "quiet" }, run.name),
    element("b", {}, finding.kind),
    element("span", {}, finding.message),
    withLinks && chart && button({ ...whole, open: chart.title, focus: run.id, at: finding.step }, "Show on the curve"),
    withLinks && details,
  );
}
