// Turns the curves of one chart into shapes to draw and lines to read, and says what can't be drawn.

import { counted, number, place, someOf } from "page/format.js";
import { FLOOR, isDrawable } from "page/frame.js";
import { noShapes } from "page/plot.js";
import { extent, interpolated, meanCurve, smoothed, sortedByX } from "page/statistics.js";

/** @typedef {{name: string, colour: string, dash: string}} Pen */

const DIGITS = 7; // What a 32-bit float holds.
const MOST_DOTS = 40;
const MOST_OF_IT = 0.9;
const FAINT = { alpha: 0.22, width: 1 };
const STRONG = { alpha: 1, width: 1.6 };

export class Drawing {
  shapes = noShapes();
  /** @type {Readable[]} */
  readables = [];
  /** @type {Map<string, Set<string>>} For each sentence, the names that it is about. */
  #omitted = new Map();

  /** @param {{axis: string, weight: number, isLog: boolean, from: number, to: number}} options */
  constructor(options) {
    this.options = options;
  }

  notes() {
    return [...this.#omitted].map(([sentence, names]) => `${sentence}: ${someOf([...names])}.`);
  }

  /**
   * With smoothing, the logged values stay in view as a faint line.
   * @param {Curve} curve
   * @param {Pen} pen
   * @param {{withBand?: boolean, isApart?: boolean}} options
   */
  addRun(curve, pen, { withBand = false, isApart = false } = {}) {
    const { axis, weight } = this.options;
    if (!this.#hasAxis(curve, pen.name)) return;
    const logged = { x: curve[axis], y: curve.value };
    const smooth = smoothed(curve, axis, weight);
    const strength = isApart ? { alpha: 0.6, width: 1 } : STRONG;
    if (withBand && curve.low) this.#addBand(logged.x, curve.low, curve.high, pen);
    this.#addLine(logged, pen, weight ? FAINT : strength, true);
    if (weight) this.#addLine(smooth, pen, strength, false);
    const levels = curve.count && sortedByX(smooth);
    /** @param {number} index */
    const figuresAt = (index) => {
      const level = levels ? `about ${number(interpolated(levels, logged.x[index]))}` : number(smooth.y[index], DIGITS);
      const figures = [place("step", curve.step[index]), axis !== "step" && place(axis, logged.x[index])];
      figures.push(`logged ${number(curve.value[index], DIGITS)}`, weight > 0 && `smoothed ${level}`);
      if (withBand && curve.low && !curve.count)
        figures.push(`batches ${number(curve.low[index])} to ${number(curve.high[index])}`);
      return figures.flatMap((figure) => figure || []);
    };
    this.readables.push({ ...pen, ...logged, figuresAt });
  }

  /**
   * The runs themselves are faint lines behind it, so the mean hides no spike.
   * @param {[Run, Curve][]} members
   * @param {Pen} pen
   */
  addMean(members, pen) {
    const { axis, weight } = this.options;
    const drawable = members.filter(([run, curve]) => this.#hasAxis(curve, run.name));
    const curves = drawable.map(([, curve]) => curve);
    if (!curves.length) return;
    for (const curve of curves) this.#addLine({ x: curve[axis], y: curve.value }, pen, FAINT, true);
    const mean = meanCurve(curves.map((curve) => sortedByX(smoothed(curve, axis, weight))));
    if (!mean.x.length) this.#omit("No mean, since the runs don't overlap here", pen.name);
    const ranges = curves.map((curve) => extent(curve[axis]));
    const [first, last] = extent(ranges.flat());
    const short = drawable.filter((_, index) => ranges[index][1] - first < MOST_OF_IT * (last - first));
    for (const [run] of short) this.#omit("A mean goes only as far as its shortest run", run.name);
    const [low, high] = [-1, 1].map((sign) => mean.y.map((y, index) => y + sign * mean.spread[index]));
    this.#addBand(mean.x, low, high, pen);
    this.#addLine(mean, pen, { ...STRONG, width: 2 }, false);
    const isThinned = curves.some((curve) => curve.count);
    /** @param {number} index */
    const figuresAt = (index) => {
      const isRough = isThinned || !mean.isExact(index);
      const value = isRough ? `about ${number(mean.y[index])}` : number(mean.y[index], DIGITS);
      const spread = Number.isNaN(mean.spread[index]) ? "" : ` ± ${number(mean.spread[index])}`;
      return [
        place(axis, mean.x[index]),
        `${weight ? "smoothed " : ""}mean ${value}${spread}`,
        counted(curves.length, "run"),
      ];
    };
    this.readables.push({ ...pen, x: mean.x, y: mean.y, figuresAt });
  }

  /**
   * @param {Curve} curve
   * @param {number} step
   * @param {string} text
   * @param {string} colour
   */
  addFlag(curve, step, text, colour) {
    const { axis } = this.options;
    if (!curve[axis]) return;
    const x = axis === "step" ? step : interpolated(sortedByX({ x: curve.step, y: curve[axis] }), step);
    // A zoomed curve ends near the frame, and so can't place a step beyond it.
    const isZoomed = !Number.isNaN(this.options.from) || !Number.isNaN(this.options.to);
    const isCovered = step >= curve.step[0] && step <= curve.step[curve.step.length - 1];
    if (Number.isFinite(x) && (axis === "step" || isCovered || !isZoomed)) this.shapes.flags.push({ x, text, colour });
  }

  /**
   * @param {Curve} curve
   * @param {string} name
   */
  #hasAxis(curve, name) {
    const { axis } = this.options;
    const known = curve[axis]?.filter(Number.isFinite).length ?? 0;
    if (!known)
      this.#omit(
        `Not drawn, since no ${axis === "time" ? "time" : `count of ${axis.replace(/s?$/, "s")}`} is stored for`,
        name,
      );
    else if (known < curve.value.length)
      this.#omit(`Points outside the count of ${axis.replace(/s?$/, "s")} aren't drawn`, name);
    return known > 0;
  }

  /**
   * @param {string} sentence
   * @param {string} name
   */
  #omit(sentence, name) {
    this.#omitted.set(sentence, (this.#omitted.get(sentence) ?? new Set()).add(name));
  }

  /**
   * @param {Points} points
   * @param {Pen} pen
   * @param {{alpha: number, width: number}} strength
   * @param {boolean} isLogged whether these are stored values, of which each that can't be drawn gets a mark
   */
  #addLine({ x, y }, { name, colour, dash }, strength, isLogged) {
    const { isLog, from, to } = this.options;
    const placed = [...x.keys()].filter((index) => Number.isFinite(x[index]));
    const drawn = placed.filter((index) => isDrawable(y[index], isLog));
    const line = { x: drawn.map((index) => x[index]), y: drawn.map((index) => y[index]) };
    // Dashes on a faint line would only be noise.
    this.shapes.lines.push({ ...line, colour, ...strength, dash: strength === FAINT ? "solid" : dash });
    const inView = drawn.filter((index) => !(x[index] < from || x[index] > to));
    if (inView.length <= (strength === FAINT ? 1 : MOST_DOTS)) {
      this.shapes.dots.push(...inView.map((index) => ({ x: x[index], y: y[index], colour })));
    }
    for (const index of isLogged ? placed.filter((each) => !isDrawable(y[each], isLog)) : []) {
      const isAbove = !isDrawable(y[index]);
      this.shapes.marks.push({ x: x[index], isAbove, colour });
      if (!isAbove) this.#omit("A log scale has no place for 0 or less. Triangles mark such values of", name);
      else if (Number.isFinite(y[index])) this.#omit("Values beyond 1e300 are marked like infinity", name);
    }
  }

  /**
   * @param {number[]} x
   * @param {number[]} low
   * @param {number[]} high
   * @param {Pen} pen
   */
  #addBand(x, low, high, { colour }) {
    const { isLog } = this.options;
    const kept = [...x.keys()].filter(
      (index) => Number.isFinite(x[index]) && isDrawable(low[index]) && isDrawable(high[index], isLog),
    );
    const back = kept.toReversed();
    const outline = {
      x: [...kept, ...back].map((index) => x[index]),
      y: [
        ...kept.map((index) => (isLog ? Math.max(low[index], FLOOR) : low[index])),
        ...back.map((index) => high[index]),
      ],
    };
    if (kept.length > 1) this.shapes.bands.push({ ...outline, colour });
  }
}
