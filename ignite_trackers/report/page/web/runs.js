// The runs as they now stand, and their groups.

import { number, setting } from "page/format.js";
import { allChosen, chosen } from "page/view.js";

// They can be told apart on white and on black, and mostly by the colour-blind too.
const COLOURS = [
  "#2a7fd4",
  "#ee7d1c",
  "#1fa37a",
  "#d6457f",
  "#8f6be0",
  "#b8960c",
  "#1eaec6",
  "#a8674a",
  "#7d8896",
  "#78a821",
];
const FOLDER = "(folder)";
const NEARLY_ALL = 0.98;

export const store = {
  /** @type {Sweep} */
  sweep: { runs: [], settings: [], shared: [], over: { name: "seed", others: [] }, scores: [], charts: [] },
  /** @type {Run[]} */
  runs: [],
  /** @type {string[]} */
  settings: [],
  /** @type {string[]} */
  notices: [],
  reading: 0,
};

let versions = 0;
/** @type {Map<string, Summary & {version: number}>} */
const summaries = new Map();
/** @type {Map<string, string>} A run keeps its colour when others come and go. */
const colours = new Map();

/** @param {number} place */
export function colourAt(place) {
  if (place < COLOURS.length) return COLOURS[place];
  // Steps of the golden angle round the colour wheel keep any number of runs apart.
  const hue = (place * 137.508) % 360;
  const lightness = [0.48, 0.6, 0.4][place % 3];
  const channels = [0, 8, 4].map((offset) => {
    const sector = (offset + hue / 30) % 12;
    return lightness - 0.62 * Math.min(lightness, 1 - lightness) * Math.max(-1, Math.min(sector - 3, 9 - sector, 1));
  });
  return `#${channels
    .map((channel) =>
      Math.round(255 * channel)
        .toString(16)
        .padStart(2, "0"),
    )
    .join("")}`;
}

/**
 * Gives whether anything has changed.
 * @param {Update} update
 */
export function take({ sweep, runs, notices, reading }) {
  const isSame =
    !sweep && !Object.keys(runs).length && reading === store.reading && `${notices}` === `${store.notices}`;
  if (isSame) return false;
  for (const [id, summary] of Object.entries(runs)) summaries.set(id, { ...summary, version: ++versions });
  Object.assign(store, { sweep: sweep ?? store.sweep, notices, reading });
  // Other loggers' runs often have no settings, and seeds then lie side by side in a folder.
  const folders = store.sweep.runs.map(({ id }) => id.split(/[/\\]/).slice(0, -1).join("/"));
  const hasFolders = new Set(folders).size > 1 && new Set(folders).size < folders.length;
  const settings = [...store.sweep.settings, ...(hasFolders ? [{ name: FOLDER, values: folders }] : [])];
  store.settings = settings.map(({ name }) => name);
  store.runs = store.sweep.runs.map(({ id, name }, index) => {
    const colour = colours.get(id) ?? colourAt(colours.size);
    colours.set(id, colour);
    const summary = /** @type {Summary & {version: number}} */ (summaries.get(id));
    return { ...summary, id, name, colour, settings: new Map(settings.map((each) => [each.name, each.values[index]])) };
  });
  return true;
}

/**
 * @param {Run} run
 * @param {string} key
 * @param {Which} which
 */
export function scoreOf(run, key, which) {
  const point = Object.hasOwn(run.values, key) ? run.values[key][which] : null;
  return point ? { value: Number(point[0]), step: point[1] } : null;
}

/** The settings by which the runs are grouped, or null. */
export function grouping() {
  if (chosen("over")) return [...store.sweep.over.others, ...allChosen("group").filter((name) => name === FOLDER)];
  const names = allChosen("group").filter((name) => store.settings.includes(name));
  return names.length ? names : null;
}

/**
 * Without a grouping, each run is a group.
 * @param {Run[]} runs
 * @returns {Group[]}
 */
export function groupsOf(runs) {
  const names = grouping();
  if (!names) return runs.map((run) => ({ name: run.name, colour: run.colour, runs: [run], apart: [] }));
  /** @param {Run} run */
  const identityOf = (run) => JSON.stringify(names.map((name) => run.settings.get(name)));
  const identities = [...new Set(store.runs.map(identityOf))];
  /** @type {Map<string, Run[]>} */
  const members = new Map();
  for (const run of runs) members.set(identityOf(run), [...(members.get(identityOf(run)) ?? []), run]);
  return [...members].map(([identity, all]) => {
    const furthest = Math.max(...all.map((run) => run.step ?? 0));
    const judged = all.map((run) => ({ run, why: whyApart(run, furthest) }));
    const settings = names.map((name) => `${name}=${setting(all[0].settings.get(name)) || "(not set)"}`);
    return {
      name: settings.join(", ") || "all runs",
      colour: colourAt(identities.indexOf(identity)),
      runs: judged.filter(({ why }) => !why).map(({ run }) => run),
      apart: judged.filter(({ why }) => why),
    };
  });
}

/**
 * Empty for a run that counts. One that doesn't say how it ended is apart if it is clearly shorter than its group.
 * @param {Run} run
 * @param {number} furthest
 */
export function whyApart(run, furthest = 0) {
  if (!run.isRead) return "being read";
  if (chosen("unfinished") || run.status === "finished") return "";
  if (run.status !== "unknown") return run.status;
  return (run.step ?? 0) < NEARLY_ALL * furthest ? `ends at step ${number(run.step ?? 0)}` : "";
}
