// Every number that the page works out comes from here.

/**
 * The sample's standard deviation, which is NaN for one value. A NaN is never averaged away.
 * @param {number[]} values
 */
export function meanAndSpread(values) {
  // Counted from one of them, so that equal values have a spread of exactly 0.
  const base = values.find(Number.isFinite) ?? 0;
  const mean = base + values.reduce((sum, value) => sum + (value - base), 0) / values.length;
  const squares = values.reduce((sum, value) => sum + (value - mean) ** 2, 0);
  return { mean, spread: Math.sqrt(squares / (values.length - 1)) };
}

/**
 * TensorBoard's moving average, with its correction for the first points.
 *
 * A thinned curve is smoothed from the means of its stretches. Its points won't do, since most of them are extremes.
 * Without thinning each point is a stretch of one, and the result is exact.
 * @param {Curve} curve
 * @param {string} axis
 * @param {number} weight
 * @returns {Points}
 */
export function smoothed(curve, axis, weight) {
  /** @param {number} count */
  const weightOf = (count) => (1 - weight ** count) / (1 - weight);
  /** @type {Points} */
  const points = { x: [], y: [] };
  let sum = 0;
  let total = 0;
  for (const [index, value] of curve.value.entries()) {
    const count = curve.count ? curve.count[index] : Number(Number.isFinite(value));
    const mean = curve.mean ? curve.mean[index] : value;
    if (count < 0) continue;
    points.x.push(curve[axis][index]);
    if (count === 0) {
      points.y.push(value);
      continue;
    }
    const toMiddle = (count + 1) / 2;
    const share = weightOf(toMiddle) / (total * weight ** toMiddle + weightOf(toMiddle));
    points.y.push(total ? (sum / total) * (1 - share) + mean * share : mean);
    sum = sum * weight ** count + mean * weightOf(count);
    total = total * weight ** count + weightOf(count);
  }
  return points;
}

/**
 * How many earlier points still count for a millionth in a smoothed value.
 * @param {number} weight
 */
export function memoryOf(weight) {
  return weight ? Math.ceil(Math.log(1e-6) / Math.log(weight)) : 0;
}

/**
 * The index of the last of the sorted numbers that isn't above `x`, or -1.
 * @param {number[]} sorted
 * @param {number} x
 */
export function lastUpTo(sorted, x) {
  let low = 0;
  let high = sorted.length;
  while (low < high) {
    const middle = (low + high) >> 1;
    if (sorted[middle] <= x) low = middle + 1;
    else high = middle;
  }
  return low - 1;
}

/**
 * @param {Points} points sorted by x
 * @param {number} x
 */
export function interpolated(points, x) {
  const index = Math.max(lastUpTo(points.x, x), 0);
  if (points.x[index] >= x || index === points.x.length - 1) return points.y[index];
  const share = (x - points.x[index]) / (points.x[index + 1] - points.x[index]);
  return points.y[index] * (1 - share) + points.y[index + 1] * share;
}

/**
 * Those with an x, in its order.
 * @param {Points} points
 * @returns {Points}
 */
export function sortedByX({ x, y }) {
  const order = [...x.keys()].filter((index) => Number.isFinite(x[index])).sort((a, b) => x[a] - x[b]);
  return { x: order.map((index) => x[index]), y: order.map((index) => y[index]) };
}

/**
 * Several points at one x, as in an epoch that is counted in whole numbers, become their mean.
 * @param {Points} points sorted by x
 * @returns {Points}
 */
function oneForEachX({ x, y }) {
  const starts = [...x.keys()].filter((index) => x[index] !== x[index - 1]);
  return {
    x: starts.map((index) => x[index]),
    y: starts.map((index, place) => meanAndSpread(y.slice(index, starts[place + 1])).mean),
  };
}

/**
 * Over the range that all of them cover, so that the mean doesn't jump where one ends.
 * @param {Points[]} sorted each by x
 */
export function meanCurve(sorted) {
  const curves = sorted.map(oneForEachX);
  const first = Math.max(...curves.map(({ x }) => x[0]));
  const last = Math.min(...curves.map(({ x }) => x[x.length - 1]));
  const shared = curves.map(({ x }) => x.filter((each) => each >= first && each <= last));
  const x = shared.reduce((densest, each) => (each.length > densest.length ? each : densest));
  const figures = x.map((at) => meanAndSpread(curves.map((curve) => interpolated(curve, at))));
  return {
    x,
    y: figures.map(({ mean }) => mean),
    spread: figures.map(({ spread }) => spread),
    /** @param {number} index */
    isExact: (index) =>
      sorted.every((curve) => {
        const own = lastUpTo(curve.x, x[index]);
        return curve.x[own] === x[index] && curve.x[own - 1] !== x[index];
      }),
  };
}

/**
 * @param {Iterable<number>} values
 * @returns {[number, number]} the lowest and the highest, which are infinite if there are none
 */
export function extent(values) {
  let low = Number.POSITIVE_INFINITY;
  let high = Number.NEGATIVE_INFINITY;
  for (const value of values) {
    if (value < low) low = value;
    if (value > high) high = value;
  }
  return [low, high];
}
