// The columns that the table of runs can have, and what each holds for a group of runs.

import { element } from "page/dom.js";
import { number, setting } from "page/format.js";
import { grouping, scoreOf, store } from "page/runs.js";
import { meanAndSpread } from "page/statistics.js";

/**
 * @typedef {{order: number | string | null, content: (Node | string | false)[], title?: string, style?: string}} Cell
 * @typedef {object} Column
 * @property {string} id
 * @property {string} title
 * @property {string} [above] a word above the title
 * @property {boolean} isUsual whether it is shown unless the user says otherwise
 * @property {"lowest" | "highest" | null} [best]
 * @property {(runs: Run[], digits?: number) => Cell} cell
 */

const USUAL_SCORES = 3;
const USUAL_SETTINGS = 8;

/**
 * The first score comes before the settings, so that a narrow screen has it too.
 * @returns {Column[]}
 */
export function allColumns() {
  const scores = store.sweep.scores.map(({ key, best }, place) => scoreColumns(key, best, place < USUAL_SCORES));
  const groupedBy = grouping();
  const settings = store.settings.map((name, place) => ({
    id: `setting:${name}`,
    title: name,
    isUsual: groupedBy?.includes(name) || (place < USUAL_SETTINGS && place < store.sweep.settings.length),
    cell: (/** @type {Run[]} */ runs) => settingCell(runs, name),
  }));
  return [
    { id: "status", title: "status", isUsual: true, cell: statusCell },
    ...(scores[0] ?? []),
    ...settings,
    ...scores.slice(1).flat(),
    { id: "step", title: "step", isUsual: true, cell: stepCell },
  ];
}

/**
 * @param {string} key
 * @param {"lowest" | "highest" | null} best
 * @param {boolean} isUsual
 * @returns {Column[]}
 */
function scoreColumns(key, best, isUsual) {
  /** @type {Which[]} */
  const kinds = best === "highest" ? ["last", "highest", "lowest"] : ["last", "lowest", "highest"];
  return kinds.map((which) => ({
    id: `${which}:${key}`,
    title: key,
    above: which === best ? `best (${best})` : which,
    isUsual: isUsual && (which === "last" || which === best),
    best,
    cell: (runs, digits) => scoreCell(runs, key, which, digits),
  }));
}

/**
 * @param {Run[]} runs
 * @param {string} key
 * @param {Which} which
 * @param {number} [digits]
 * @returns {Cell}
 */
function scoreCell(runs, key, which, digits) {
  const scores = runs.flatMap((run) => scoreOf(run, key, which) ?? []);
  if (!scores.length) return { order: null, content: [] };
  const { mean, spread } = meanAndSpread(scores.map(({ value }) => value));
  const beside = [
    Number.isNaN(spread) ? "" : ` ± ${number(spread, 2)}`,
    scores.length < runs.length ? ` (of ${scores.length})` : "",
  ];
  return {
    order: Number.isNaN(mean) ? null : mean,
    content: [number(mean, digits), element("span", { class: "quiet" }, beside)],
    title: scores.map(({ value, step }) => `${value} at step ${number(step)}`).join("\n"),
    style: Number.isFinite(mean) ? "" : "bad",
  };
}

/**
 * @param {Run[]} runs
 * @param {string} name
 * @returns {Cell}
 */
function settingCell(runs, name) {
  const values = [...new Set(runs.map((run) => run.settings.get(name) ?? ""))];
  const [only] = values;
  const title = values.join("\n");
  if (values.length > 1) return { order: null, content: [`${values.length} values`], title, style: "quiet" };
  const order = only === "" ? null : Number.isFinite(Number(only)) ? Number(only) : only;
  return { order, content: [setting(only)], title, style: "setting" };
}

/**
 * @param {Run[]} runs
 * @returns {Cell}
 */
function statusCell(runs) {
  const statuses = [...new Set(runs.map((run) => (run.isRead ? run.status : "being read")))];
  const kinds = [...new Set(runs.flatMap((run) => run.findings).map(({ kind }) => kind))].filter(
    (kind) => !statuses.includes(kind),
  );
  const found =
    kinds.length > 0 &&
    element("span", { class: "bad found" }, `, ${kinds[0]}${kinds.length > 1 ? ` +${kinds.length - 1}` : ""}`);
  const status = element("span", { class: statuses.length === 1 && statuses[0] }, statuses.join(", "));
  return { order: `${statuses} ${kinds}`, content: [status, found], title: kinds.join(", ") };
}

/**
 * @param {Run[]} runs
 * @returns {Cell}
 */
function stepCell(runs) {
  const steps = runs.flatMap((run) => run.step ?? []);
  if (!steps.length) return { order: null, content: [] };
  const [low, high] = [Math.min(...steps), Math.max(...steps)];
  const { total } = runs[0];
  // A run that was stopped early, as at a NaN, has finished too.
  const share = runs.length === 1 && total && low < total ? ` (${Math.floor((100 * low) / total)}%)` : "";
  return { order: low, content: [low === high ? number(low) + share : `${number(low)} to ${number(high)}`] };
}
