// Which runs the view shows: those that pass the filter, and of them those that are ticked.

import { setting } from "page/format.js";
import { scoreOf, store } from "page/runs.js";
import { allChosen, chosen } from "page/view.js";

const OWN_FIELDS = ["status", "name", "step"];

/** Those that pass the filter. */
export function filteredRuns() {
  const all = terms();
  return store.runs.filter((run) => all.every((term) => passes(run, term)));
}

/** Those that are ticked too. */
export function shownRuns() {
  const hidden = new Set(allChosen("hide"));
  return filteredRuns().filter((run) => !hidden.has(run.id));
}

/** Says what a shortened name was taken for, and which names fit nothing. */
export function aboutFilter() {
  const sentences = terms().flatMap(({ text, name, operator, field }) => {
    if (!operator || field === name) return [];
    if (field) return `${name} is taken for ${field}.`;
    return store.runs.some((run) => run.name.includes(text)) ? [] : `No setting or key is called ${name}.`;
  });
  return [...new Set(sentences)].join(" ");
}

/** A term is a word to look for, or compares the status, the step, a setting or a key's last value. */
function terms() {
  const texts = chosen("filter")
    .replace(/\s*(<=|>=|!=|[<>=])\s*/g, "$1")
    .split(/\s+/);
  return texts.map((text) => {
    const [, name, operator, wanted] = /^(.+?)(<=|>=|!=|[<>=])(.*)$/.exec(text) ?? [];
    return { text, name, operator, wanted, field: operator ? fullName(name) : undefined };
  });
}

/**
 * The end of a name will do. Of several keys it means the first, which is the most telling.
 * @param {string} name
 */
function fullName(name) {
  const shared = store.sweep.shared.map(([each]) => each);
  const names = [...OWN_FIELDS, ...store.settings, ...shared, ...store.sweep.scores.map(({ key }) => key)];
  /** @param {string} separators */
  const endingAfter = (separators) =>
    names.find((each) => [...separators].some((separator) => each.endsWith(separator + name)));
  return names.find((each) => each === name) ?? endingAfter("/.") ?? endingAfter("_-");
}

/**
 * @param {Run} run
 * @param {ReturnType<typeof terms>[number]} term
 */
function passes(run, { text, operator, wanted, field }) {
  if (!operator) {
    const words = [run.name, run.status, ...run.settings.values(), ...run.findings.map(({ kind }) => kind)];
    // Only as a whole, since a path that all runs share may hold the name of one.
    const isShared = store.sweep.shared.some(([, value]) => value.toLowerCase() === text.toLowerCase());
    return isShared || words.join("\n").toLowerCase().includes(text.toLowerCase());
  }
  if (wanted === "") return true; // It is still being typed.
  const own = field === undefined ? null : fieldOf(run, field);
  if (own == null) return run.name.includes(text) || operator === "!=";
  // A long seed would lose its last digits as a number.
  const areNumbers = own !== "" && !/^\d{16,}$/.test(own) && !Number.isNaN(Number(own) - Number(wanted));
  if (!areNumbers && operator !== "=" && operator !== "!=") return false;
  const isEqual = own.toLowerCase() === wanted.toLowerCase() || setting(own) === wanted;
  const difference = isEqual ? 0 : areNumbers ? Number(own) - Number(wanted) : 1;
  return operator === "!=" ? difference !== 0 : operator.includes("<=>"[Math.sign(difference) + 1]);
}

/**
 * @param {Run} run
 * @param {string} name in full
 */
function fieldOf(run, name) {
  if (OWN_FIELDS.includes(name)) return Reflect.get(run, name)?.toString();
  if (run.settings.has(name)) return run.settings.get(name);
  return store.sweep.shared.find(([each]) => each === name)?.[1] ?? scoreOf(run, name, "last")?.value.toString();
}
