// The ranges of a chart's axes.

import { extent, interpolated } from "page/statistics.js";

const LARGEST = 1e300; // The library's own arithmetic would overflow near the largest float.
/** Where a band ends on a log scale if it reaches 0. That is far below any frame. */
export const FLOOR = 1e-300;

/**
 * @param {number} y
 * @param {boolean} isLog
 */
export function isDrawable(y, isLog = false) {
  return Math.abs(y) < LARGEST && !(isLog && y <= 0);
}

/**
 * It holds all that lies between `from` and `to`, so no spike is cut off.
 * @param {Shapes} shapes
 * @param {{axis?: string, isLog?: boolean, from?: number, to?: number}} options
 * @returns {Frame}
 */
export function frameAround(shapes, { axis = "", isLog = false, from = Number.NaN, to = Number.NaN } = {}) {
  const points = [...shapes.dots, ...shapes.marks, ...shapes.flags];
  const edges = shapes.boxes.flatMap(({ left, right }) => [left, right]);
  const [first, last] = extent(
    [...shapes.lines.flatMap(({ x }) => extent(x)), ...points.map(({ x }) => x), ...edges].filter(Number.isFinite),
  );
  const whole = padded([first, last], 0.015);
  const low = Number.isNaN(from) ? whole[0] : from;
  const high = Number.isNaN(to) ? whole[1] : to;
  const heights = [
    ...shapes.dots.filter(({ x }) => x >= low && x <= high).map(({ y }) => y),
    ...shapes.boxes.flatMap(({ bottom, top }) => [bottom, top]),
  ];
  for (const { x, y } of [...shapes.lines, ...shapes.bands]) {
    heights.push(...extent(y.filter((each, index) => x[index] >= low && x[index] <= high && each !== FLOOR)));
  }
  // A line that comes in from outside counts where it crosses the edge.
  for (const line of shapes.lines) {
    heights.push(
      ...[low, high].filter((x) => x > line.x[0] && x < line.x[line.x.length - 1]).map((x) => interpolated(line, x)),
    );
  }
  const range = extent(heights.filter((y) => isDrawable(y, isLog)));
  const [bottom, top] = padded(isLog ? [Math.log(range[0]), Math.log(range[1])] : range, 0.06);
  return {
    axis,
    isLog,
    x: high > low ? [low, high] : padded([low, low], 0),
    y: isLog ? [Math.exp(bottom), Math.exp(top)] : [bottom, top],
  };
}

/**
 * @param {number[]} range
 * @param {number} share
 * @returns {[number, number]}
 */
function padded([low, high], share) {
  if (!(low <= high)) return [0, 1];
  const isFlat = high - low <= 1e-9 * Math.abs(high);
  const margin = isFlat ? Math.abs(high) / 10 || 1 : (high - low) * share;
  return [low - margin, high + margin];
}
