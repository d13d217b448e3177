// One chart: a value in training and in its evaluations, for the runs or groups that are shown.

import { element, swatch, update } from "page/dom.js";
import { Drawing } from "page/drawing.js";
import { shownRuns } from "page/filter.js";
import { counted, number } from "page/format.js";
import { frameAround } from "page/frame.js";
import { drawWhenNear } from "page/lazy.js";
import { Plot } from "page/plot.js";
import { Readout } from "page/readout.js";
import { colourAt, grouping, groupsOf, store } from "page/runs.js";
import { Curves, start } from "page/source.js";
import { memoryOf } from "page/statistics.js";
import { allChosen, button, change, chosen, chosenNumber } from "page/view.js";

const DASHES = ["solid", "dashed", "dotted", "dashdot"];
const AXES = ["step", "epoch", "time", "samples", "tokens"];
const POINTS_OF_A_CHART = 40_000;
const MOST_POINTS = 2000;
const FEWEST_POINTS = 150;
const LONGEST_LEGEND = 10;
const STEPS_OF_KEYS = new Map([
  ["ArrowRight", 1],
  ["ArrowLeft", -1],
  ["End", 1e9],
  ["Home", -1e9],
]);

export function chartOptions() {
  return {
    axis: AXES.find((axis) => axis === chosen("x")) ?? "step",
    weight: Math.min(Math.max(chosenNumber("smooth", 0), 0), 0.99),
    isLog: Boolean(chosen("log")),
    from: chosenNumber("from", Number.NaN),
    to: chosenNumber("to", Number.NaN),
  };
}

export class Chart {
  /** @type {Map<string, Curves>} */
  #curves = new Map();
  #drawnFor = "";
  /** @type {Frame | undefined} */
  #frame;
  #heading = element("h3");
  #legend = element("ul", { class: "legend" });
  #notes = element("div", { class: "notes" });

  /**
   * @param {string} title
   * @param {boolean} isLarge
   */
  constructor(title, isLarge = false) {
    this.title = title;
    this.isLarge = isLarge;
    const area = element("div", { class: "plot", tabindex: 0, role: "application", "aria-label": `Chart of ${title}` });
    this.plot = new Plot(area, { point: (x, y) => this.readout.show(x, y), zoom: (x, y) => this.#zoom(x, y) });
    /** @type {Readout} */
    this.readout = new Readout(this.plot, isLarge ? 20 : 6);
    this.#heading.textContent = title;
    const caption = element("figcaption", {}, this.#heading, !isLarge && button({ open: title }, "Enlarge"));
    this.node = element("figure", { class: "chart" }, caption, area, this.#legend, this.#notes, this.readout.node);
    area.addEventListener("keydown", (event) => this.#onKey(event));
    area.addEventListener("dblclick", () => change({ from: null, to: null, y: null }));
    for (const name of ["mouseleave", "blur"]) area.addEventListener(name, () => this.readout.hide());
    drawWhenNear(this.node, this);
  }

  release() {
    this.plot.release();
    this.#curves.clear();
    this.#drawnFor = "";
  }

  async draw() {
    const options = chartOptions();
    const focus = this.isLarge ? store.runs.find(({ id }) => id === chosen("focus")) : undefined;
    const keys = store.sweep.charts.find(({ title }) => title === this.title)?.keys ?? [];
    const isGrouped = !focus && grouping() !== null;
    const groups = focus
      ? [{ name: focus.name, colour: focus.colour, runs: [focus], apart: [] }]
      : groupsOf(shownRuns());
    const runs = groups.flatMap((group) => [...group.runs, ...group.apart.map(({ run }) => run)]);
    const signs = groups.map(({ name, colour, runs: own, apart }) => [name, colour, own.length, apart.length]);
    const isDark = matchMedia("(prefers-color-scheme: dark)").matches;
    const state = JSON.stringify([options, keys, signs, runs.map(({ version }) => version), allChosen("y"), isDark]);
    if (state === this.#drawnFor) return;

    const present = keys.filter((key) => runs.some((run) => run.keys.includes(key)));
    const curves = await Promise.all(present.map((key) => this.#fetch(key, runs, options)));
    const drawing = new Drawing(options);
    // With one run or group, the colours are free to tell the keys apart.
    const isAlone = groups.length === 1;
    const pens = present.map((key, place) => ({
      key,
      colour: colourAt(keys.indexOf(key)),
      dash: isAlone ? "solid" : DASHES[place % DASHES.length],
    }));
    for (const [place, { key, colour, dash }] of pens.entries()) {
      for (const group of groups) {
        const pen = { colour: isAlone ? colour : group.colour, dash };
        /** @param {string} name */
        const named = (name) => ({
          ...pen,
          name: runs.length === 1 ? key : present.length > 1 ? `${name}, ${key}` : name,
        });
        addGroup(drawing, group, key, curves[place], named, { isGrouped, withBand: runs.length === 1 });
      }
    }
    const [title, bottom, top] = allChosen("y");
    this.#frame = frameAround(drawing.shapes, options);
    if (title === this.title && Number(bottom) < Number(top) && !(options.isLog && Number(bottom) <= 0)) {
      this.#frame.y = [Number(bottom), Number(top)];
    }
    const isThinned = curves.some((each) => [...each.values()].some((curve) => curve.count));
    const isCoarse = start.saved && isThinned && (chosen("from") || chosen("to"));
    const notes = [
      ...drawing.notes(),
      ...(isCoarse ? ["This saved page has only some of the points. `show` and --full have all."] : []),
    ];
    const unread = runs.filter((run) => !run.isRead).length;
    if (unread) notes.push(`Still reading ${counted(unread, "run")}, so a curve may end early.`);
    this.#heading.textContent = present.length === 1 ? present[0] : this.title;
    update(
      this.#notes,
      notes.map((note) => element("p", {}, note)),
    );
    const spread = `one standard deviation${isThinned ? " of the runs' levels" : ""}`;
    this.#drawLegend(present.length > 1 ? pens : [], groups, present, [
      drawing.shapes.bands.length > 0 && `band: ${isGrouped ? spread : "lowest to highest batch"}`,
      isThinned && (start.saved ? "thinned" : "thinned: zoom in for every point"),
    ]);
    await this.plot.draw(drawing.shapes, this.#frame);
    this.readout.follow(drawing.readables, this.#frame);
    if (focus && !this.#drawnFor && chosen("at") && !chosen("x")) this.readout.showFrom(Number(chosen("at")));
    this.#drawnFor = state;
  }

  /**
   * @param {string} key
   * @param {Run[]} runs
   * @param {ReturnType<typeof chartOptions>} options
   */
  #fetch(key, runs, { axis, weight, from, to }) {
    const curves = this.#curves.get(key) ?? new Curves(key);
    this.#curves.set(key, curves);
    const having = runs.filter((run) => run.keys.includes(key));
    // In halves, so that one more run seldom changes what the others have sent.
    const share =
      MOST_POINTS / 2 ** Math.max(Math.ceil(Math.log2((having.length * MOST_POINTS) / POINTS_OF_A_CHART)), 0);
    const isZoomed = !Number.isNaN(from) || !Number.isNaN(to);
    const low = Number.isNaN(from) ? -Number.MAX_VALUE : from;
    const high = Number.isNaN(to) ? Number.MAX_VALUE : to;
    return curves.of(
      having,
      Math.max(Math.round(share), FEWEST_POINTS),
      isZoomed ? { axis, low, high, lead: memoryOf(weight) } : null,
    );
  }

  /**
   * @param {{key: string, colour: string, dash: string}[]} pens
   * @param {Group[]} groups
   * @param {string[]} keys
   * @param {(string | false)[]} aboutShapes
   */
  #drawLegend(pens, groups, keys, aboutShapes) {
    const isAlone = groups.length === 1;
    const ofKeys = pens.map(({ key, colour, dash }) => {
      const stroke = element("span", { class: "stroke" });
      stroke.style.borderTopStyle = dash === "dashdot" ? "double" : dash;
      return element("li", {}, isAlone ? swatch(colour) : stroke, key);
    });
    /** @param {Run} run */
    const isDrawn = (run) => keys.some((key) => run.keys.includes(key));
    const drawn = groups.filter((group) => group.runs.some(isDrawn) || group.apart.some(({ run }) => isDrawn(run)));
    const listed = store.runs.length === 1 ? [] : this.isLarge ? drawn : drawn.slice(0, LONGEST_LEGEND);
    const ofGroups = listed.map(({ name, colour }) => element("li", {}, !isAlone && swatch(colour), name));
    const remarks = [
      listed.length > 0 && drawn.length > listed.length && `and ${number(drawn.length - listed.length)} more`,
      ...aboutShapes,
      groups.some(({ apart }) => apart.length) && "lone fine line: in no mean",
      chosen("x") && `x: ${chartOptions().axis}`,
    ];
    update(
      this.#legend,
      ofKeys,
      ofGroups,
      remarks.map((remark) => remark && element("li", { class: "quiet" }, remark)),
    );
  }

  /**
   * The x axis is shared by all charts, and the y axis is this one's.
   * @param {[number, number] | null} x
   * @param {[number, number] | null} y
   */
  #zoom(x, y) {
    const digits = x ? Math.min(Math.max(3 - Math.floor(Math.log10(x[1] - x[0])), 0), 12) : 0;
    const [from, to] = x?.map((each) => Number(each.toFixed(digits))) ?? [];
    if (x || y)
      change({ ...(x && { from, to }), ...(y && { y: [this.title, ...y.map((each) => each.toPrecision(6))] }) });
  }

  /** @param {KeyboardEvent} event */
  #onKey(event) {
    if (event.ctrlKey || event.metaKey || event.altKey || !this.#frame) return;
    const [low, high] = this.#frame.x;
    const middle = this.readout.cursor?.x ?? (low + high) / 2;
    const steps = STEPS_OF_KEYS.get(event.key);
    /** @param {number} share */
    const zoomBy = (share) => this.#zoom([middle - (middle - low) * share, middle + (high - middle) * share], null);
    if (steps) this.readout.move(steps * (event.shiftKey ? 20 : 1));
    else if (event.key === "+" || event.key === "=") zoomBy(0.5);
    else if (event.key === "-") zoomBy(2);
    else if (event.key === "0") change({ from: null, to: null, y: null });
    else if (event.key === "Enter" && !this.isLarge) change({ open: this.title });
    else return;
    event.preventDefault();
  }
}

/**
 * @param {Drawing} drawing
 * @param {Group} group
 * @param {string} key
 * @param {Map<string, Curve>} curves by run
 * @param {(name: string) => import("page/drawing.js").Pen} penFor
 * @param {{isGrouped: boolean, withBand: boolean}} options
 */
function addGroup(drawing, group, key, curves, penFor, { isGrouped, withBand }) {
  /** @type {(run: Run) => [Run, Curve][]} */
  const withCurve = (run) => {
    const curve = curves.get(run.id);
    return curve ? [[run, curve]] : [];
  };
  const members = group.runs.flatMap(withCurve);
  if (isGrouped && members.length > 1) drawing.addMean(members, penFor(group.name));
  else for (const [, curve] of members) drawing.addRun(curve, penFor(group.name), { withBand: withBand && !isGrouped });
  for (const { run, why } of group.apart) {
    for (const [, curve] of withCurve(run)) drawing.addRun(curve, penFor(`${run.name} (${why})`), { isApart: true });
  }
  for (const [run, curve] of [...members, ...group.apart.flatMap((each) => withCurve(each.run))]) {
    for (const { kind, curve: about, step } of run.findings) {
      if (about === key && step !== null) drawing.addFlag(curve, step, kind, penFor("").colour);
    }
  }
}
