// The values under the pointer, or under the cursor that the arrow keys move.

import { element, swatch, update } from "page/dom.js";
import { isDrawable } from "page/frame.js";

const REACH = 0.012; // Of the chart's width. Within it the pointer picks by height too, so a spike can be hit.

export class Readout {
  node = element("div", { class: "readout", role: "status" });
  /** @type {Readable[]} */
  #lines = [];
  /** @type {Frame | undefined} */
  #frame;
  /** @type {{x: number, y: number} | null} */
  cursor = null;

  /**
   * @param {import("page/plot.js").Plot} plot
   * @param {number} mostLines
   */
  constructor(plot, mostLines) {
    this.plot = plot;
    this.mostLines = mostLines;
  }

  /**
   * @param {Readable[]} lines
   * @param {Frame} frame
   */
  follow(lines, frame) {
    this.#lines = lines.filter(({ x }) => x.some(Number.isFinite));
    this.#frame = frame;
    if (this.cursor) this.show(this.cursor.x, this.cursor.y);
  }

  /**
   * @param {number} x
   * @param {number} y NaN to go by x alone
   */
  show(x, y = Number.NaN) {
    const frame = this.#frame;
    if (!frame) return;
    this.cursor = { x, y };
    /** @param {number} value */
    const height = (value) => (frame.isLog ? Math.log(value) : value);
    const width = frame.x[1] - frame.x[0];
    const picks = this.#lines.map((line) => {
      const across = line.x.map((each) => Math.abs(each - x) / width);
      const up = line.y.map(
        (each) => Math.abs(height(each) - height(y)) / (height(frame.y[1]) - height(frame.y[0])) || 0,
      );
      // A point that is far off in height wins only over those that are beyond reach.
      const costs = across.map((distance, index) =>
        distance > REACH ? 1 + distance : distance + Math.min(up[index], 1) * REACH * 4,
      );
      const index = costs.reduce(
        (best, cost, each) => (cost < costs[best] || Number.isNaN(costs[best]) ? each : best),
        0,
      );
      return { line, index, distance: across[index] + up[index] };
    });
    if (picks.length > this.mostLines) picks.sort((a, b) => a.distance - b.distance);
    const shown = picks.slice(0, this.mostLines);
    const rows = shown.map(({ line, index }) => {
      const figures = line.figuresAt(index).map((figure) => element("span", { class: "figure" }, `${figure} `));
      return element(
        "p",
        {},
        element("span", { class: "name" }, swatch(line.colour), `${line.name} `),
        element("span", { class: "figures" }, figures),
      );
    });
    update(
      this.node,
      rows,
      picks.length > shown.length &&
        element("p", { class: "quiet" }, `and ${picks.length - shown.length} more, further away`),
    );
    const room = innerHeight - (this.node.parentElement?.getBoundingClientRect().bottom ?? 0);
    this.node.classList.toggle("above", room < this.node.offsetHeight);
    const points = shown.map(({ line, index }) => ({ x: line.x[index], y: line.y[index], colour: line.colour }));
    this.plot.showCursor(points.filter((point) => isDrawable(point.y, frame.isLog)));
  }

  /**
   * A window is logged at its end, so an iteration shows in the first point from there on.
   * @param {number} x
   */
  showFrom(x) {
    this.show(this.#lines[0]?.x.find((each) => each >= x) ?? x);
  }

  /** @param {number} count how many points to the right, or to the left if it is negative */
  move(count) {
    const [low, high] = this.#frame?.x ?? [0, 0];
    const places = [...new Set(this.#lines.flatMap(({ x }) => x))]
      .filter((x) => x >= low && x <= high)
      .sort((a, b) => a - b);
    const now = this.cursor?.x ?? (count > 0 ? Number.NEGATIVE_INFINITY : Number.POSITIVE_INFINITY);
    const ahead = count > 0 ? places.filter((x) => x > now) : places.filter((x) => x < now).reverse();
    if (ahead.length) this.show(ahead[Math.min(Math.abs(count), ahead.length) - 1]);
  }

  hide() {
    this.cursor = null;
    update(this.node);
    this.plot.showCursor([]);
  }
}
