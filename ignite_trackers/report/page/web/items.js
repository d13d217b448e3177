// One value of a media key, and the picture of all of a key's histograms.

import { element, swatch, table } from "page/dom.js";
import { number } from "page/format.js";
import { frameAround, isDrawable } from "page/frame.js";
import { noShapes } from "page/plot.js";

/** @param {MediaFile} file */
function fileElement({ url, type, name }) {
  const [kind] = type.split("/");
  const link = element("a", { href: url, download: name }, `Download ${name}`);
  if (!["image", "audio", "video"].includes(kind)) return link;
  const node =
    kind === "image"
      ? element("img", { src: url, alt: name })
      : element(kind, { src: url, controls: true, preload: "metadata" });
  // Chromium, for one, no longer plays Ogg's usual codec.
  const why = "Its file is damaged or gone, or this browser doesn't know the format. ";
  node.addEventListener("error", () => node.after(element("p", { class: "bad" }, why, link)), { once: true });
  return element("div", {}, node);
}

/**
 * All but its plot.
 * @param {MediaItem} item
 */
export function itemElements({ file, columns, rows, text, labels, legend, caption, note }) {
  const classes = legend?.map(([name, colour]) => element("li", {}, swatch(`#${colour}`), name)) ?? [];
  const cells = rows?.map((row) => row.map((cell) => (typeof cell === "string" ? cell : fileElement(cell))));
  return [
    file && fileElement(file),
    cells && table(columns ?? [], cells),
    text !== undefined && element("p", { class: "text" }, text),
    labels && element("p", { class: "quiet" }, `Across: ${labels[0]}. Up: ${labels[1]}.`),
    classes.length > 0 && element("ul", { class: "legend" }, classes),
    caption && element("p", { class: "quiet" }, caption),
    note && element("p", { class: "bad" }, note),
  ].flatMap((node) => node || []);
}

/**
 * Null for an item that has no plot.
 * @param {MediaItem} item
 * @param {string} colour
 * @returns {[Shapes, Frame] | null}
 */
export function itemPlot({ edges, counts, x, y, isScatter }, colour) {
  const shapes = noShapes();
  if (edges && counts) {
    const boxes = counts.map((top, bin) => ({
      left: edges[bin],
      right: edges[bin + 1],
      bottom: 0,
      top,
      colour,
      alpha: 0.8,
    }));
    shapes.boxes = boxes.filter(({ left, right }) => isDrawable(left) && isDrawable(right));
    // A bin without width, as when all values are equal, would be invisible.
    for (const box of boxes.filter(({ left, right, top }) => left === right && top)) {
      shapes.lines.push({ x: [box.left, box.left], y: [0, box.top], colour, alpha: 1, width: 3, dash: "solid" });
    }
  } else if (x && y) {
    const points = x.map((each, index) => ({ x: Number(each), y: Number(y[index]), colour }));
    const drawn = points.filter((point) => isDrawable(point.x) && isDrawable(point.y));
    shapes.marks = points
      .filter((point) => isDrawable(point.x) && !isDrawable(point.y))
      .map((point) => ({ x: point.x, isAbove: true, colour }));
    if (isScatter || drawn.length < 30) shapes.dots = drawn;
    if (!isScatter)
      shapes.lines.push({
        x: drawn.map((point) => point.x),
        y: drawn.map((point) => point.y),
        colour,
        alpha: 1,
        width: 1.6,
        dash: "solid",
      });
  } else {
    return null;
  }
  return [shapes, frameAround(shapes)];
}

/**
 * Steps run to the right and values upwards. The more values a place has, the stronger is its colour.
 * @param {Density} density
 * @param {number} step the slider's
 * @param {string} colour
 * @returns {[Shapes, Frame]}
 */
export function densityPlot({ steps, low, high, percents, badSteps }, step, colour) {
  const shapes = noShapes();
  const height = (high - low) / percents[0].length;
  for (const [column, shares] of percents.entries()) {
    const here = steps[column];
    const before = steps[column - 1] ?? 2 * here - steps[1];
    const after = steps[column + 1] ?? 2 * here - before;
    const most = Math.max(...shares);
    for (const [row, share] of shares.entries()) {
      const bottom = low + row * height;
      const alpha = 0.08 + 0.92 * (share / most);
      if (share)
        shapes.boxes.push({
          left: (before + here) / 2,
          right: (here + after) / 2,
          bottom,
          top: bottom + height,
          colour,
          alpha,
        });
    }
  }
  shapes.marks = badSteps.map((x) => ({ x, isAbove: true, colour: "#d6452b" }));
  const frame = frameAround(shapes, { axis: "step" });
  shapes.flags = [{ x: step, text: number(step), colour: "#7d8896" }];
  return [shapes, frame];
}
