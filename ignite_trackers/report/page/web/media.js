// What does it produce? For each key, the runs' media side by side under one slider.

import { arrange, byId, element, swatch, update } from "page/dom.js";
import { shownRuns } from "page/filter.js";
import { number } from "page/format.js";
import { densityPlot, itemElements, itemPlot } from "page/items.js";
import { drawWhenNear, redrawNear } from "page/lazy.js";
import { Plot } from "page/plot.js";
import { store } from "page/runs.js";
import { mediaItem, mediaSteps } from "page/source.js";
import { lastUpTo } from "page/statistics.js";
import { change, chosenNumber, isSearched } from "page/view.js";

const MILLISECONDS_FOR_A_PICTURE = 300;

/** @type {Map<string, Gallery>} */
const galleries = new Map();

export function drawMedia() {
  const keys = [...new Set(shownRuns().flatMap((run) => run.media.map(([key]) => key)))].filter(isSearched);
  const nodes = keys.map((key) => {
    const gallery = galleries.get(key) ?? new Gallery(key);
    galleries.set(key, gallery);
    return gallery.node;
  });
  arrange(byId("galleries"), nodes);
  for (const node of [byId("media"), document.querySelector("[data-go=media]")])
    node?.toggleAttribute("hidden", !keys.length);
}

class Gallery {
  /** @type {Map<string, Cell>} */
  #cells = new Map();
  /** @type {number[]} Those of all runs. */
  #steps = [];
  #slider = /** @type {HTMLInputElement} */ (element("input", { type: "range", hidden: true }));
  #label = element("output", { class: "quiet" });
  #row = element("div", { class: "cells" });

  /** @param {string} key */
  constructor(key) {
    this.key = key;
    this.node = element(
      "div",
      { class: "gallery" },
      element("div", { class: "controls" }, element("h3", {}, key), this.#slider, this.#label),
      this.#row,
    );
    this.#row.style.minHeight = "260px"; // Else all galleries would be near the screen before any has its cells.
    this.#slider.ariaLabel = `Step of ${key}`;
    this.#slider.addEventListener("input", () => {
      const index = Number(this.#slider.value);
      // At its end, the slider follows a run that goes on.
      change({ [`step:${key}`]: index === this.#steps.length - 1 ? null : this.#steps[index] }, key);
    });
    drawWhenNear(this.node, this);
  }

  async draw() {
    const runs = shownRuns().filter((run) => run.media.some(([key]) => key === this.key));
    const cells = runs.map((run) => {
      const cell = this.#cells.get(run.id) ?? new Cell(run, this.key);
      this.#cells.set(run.id, cell);
      return cell;
    });
    const changes = await Promise.all(cells.map((cell, index) => cell.follow(runs[index])));
    this.#steps = [...new Set(cells.flatMap((cell) => cell.known.steps))].sort((a, b) => a - b);
    const index = Math.max(lastUpTo(this.#steps, chosenNumber(`step:${this.key}`, Number.POSITIVE_INFINITY)), 0);
    const step = this.#steps[index];
    Object.assign(this.#slider, { max: this.#steps.length - 1, value: index, hidden: this.#steps.length < 2 });
    this.#label.textContent = this.#slider.ariaValueText = `step ${number(step)}`;
    const hasMoved = cells.some((cell) => cell.step !== step);
    for (const cell of cells) cell.step = step;
    arrange(
      this.#row,
      cells.map((cell) => cell.node),
    );
    this.#row.style.minHeight = "";
    if (hasMoved || changes.includes(true)) redrawNear();
  }
}

/**
 * The last picture stays until the next can take its place, so that the page doesn't flicker and jump.
 * @param {MediaItem[]} items
 */
async function loaded(items) {
  const node = element("div", {}, items.flatMap(itemElements));
  const pictures = Promise.allSettled([...node.querySelectorAll("img")].map((picture) => picture.decode()));
  await Promise.race([pictures, new Promise((resolve) => setTimeout(resolve, MILLISECONDS_FOR_A_PICTURE))]);
  return node;
}

/** One run's value of a key, at the slider's step or the last before it. */
class Cell {
  /** @type {MediaSteps} */
  known = { steps: [], density: null };
  step = 0;
  #sign = "";
  #drawnFor = "";
  #items = "";
  #caption = element("figcaption", { class: "quiet" });
  #body = element("div");
  #aboutDensity = element("p", { class: "quiet", hidden: true }, "Across: step. Up: value. More values, more colour.");
  #plots = [0, 1].map(() => new Plot(element("div", { class: "plot", hidden: true })));

  /**
   * @param {Run} run
   * @param {string} key
   */
  constructor(run, key) {
    this.run = run;
    this.key = key;
    this.node = element(
      "figure",
      { class: "cell" },
      this.#caption,
      this.#plots[0].node,
      this.#aboutDensity,
      this.#plots[1].node,
      this.#body,
    );
    this.#body.style.minHeight = "220px";
    drawWhenNear(this.node, this);
  }

  /**
   * Gives whether its steps have changed.
   * @param {Run} run
   */
  async follow(run) {
    this.run = run;
    const sign = run.media.find(([key]) => key === this.key)?.[1] ?? "";
    if (sign === this.#sign) return false;
    this.known = await mediaSteps(run, this.key);
    this.#sign = sign;
    return true;
  }

  release() {
    for (const plot of this.#plots) plot.release();
    this.#drawnFor = "";
  }

  async draw() {
    const { run, step, known } = this;
    const state = JSON.stringify([this.#sign, step, run.name, matchMedia("(prefers-color-scheme: dark)").matches]);
    if (state === this.#drawnFor) return;
    const own = known.steps.reduce((latest, each) => (each <= step && !(each < latest) ? each : latest), Number.NaN);
    const indices = [...known.steps.keys()].filter((index) => known.steps[index] === own);
    const items = await Promise.all(indices.map((index) => mediaItem(run, this.key, index)));
    const when = items.length
      ? `step ${number(own)}${own === step ? "" : `, its last before ${number(step)}`}`
      : "nothing yet";
    // A sound or a video plays on for as long as it is the one to show.
    if (JSON.stringify(items) !== this.#items) this.#body.replaceChildren(await loaded(items));
    this.#items = JSON.stringify(items);
    update(this.#caption, store.runs.length > 1 && [swatch(run.colour), `${run.name}: `], when);
    this.#aboutDensity.hidden = !known.density;
    this.#body.style.minHeight = "";
    const last = items.at(-1);
    const contents = [
      known.density && densityPlot(known.density, step, run.colour),
      last && itemPlot(last, run.colour),
    ];
    for (const [index, plot] of this.#plots.entries()) {
      const content = contents[index];
      plot.node.hidden = !content;
      if (content) await plot.draw(...content);
    }
    this.#drawnFor = state;
  }
}
