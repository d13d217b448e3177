// Numbers as people read them.

/**
 * Large numbers are given whole, and very large or small ones with an exponent.
 * @param {number} value
 * @param {number} digits how many are significant
 */
export function number(value, digits = 4) {
  const size = Math.abs(value);
  if (!Number.isFinite(value) || value === 0) return String(value);
  if (size < 1e-4 || size >= 1e15) return Number(value.toPrecision(digits)).toExponential();
  const significant = Math.max(digits, Math.floor(Math.log10(size)) + 1);
  return value.toLocaleString("en", { maximumSignificantDigits: significant });
}

/**
 * As many as tell these values apart, up to the 7 of a 32-bit float. An accuracy of 0.99996 is not 1 either.
 * @param {number[]} values
 */
export function digitsFor(values) {
  /** @param {number} digits */
  const countAt = (digits) => new Set([1, ...values].map((value) => value.toPrecision(digits))).size;
  return [4, 5, 6].find((digits) => countAt(digits) === countAt(7)) ?? 7;
}

/**
 * Only a fraction is rounded, since a seed has to stay whole.
 * @param {string | null | undefined} text
 */
export function setting(text) {
  return text && /^-?\d+(\.\d+(e[-+]\d+)?|e-\d+)$/.test(text) && text.length > 7
    ? number(Number(text), Math.max(digitsFor([Number(text)]), 5))
    : (text ?? "");
}

/**
 * @param {number} count
 * @param {string} noun
 */
export function counted(count, noun) {
  return `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
}

/** @param {string[]} names */
export function someOf(names) {
  return names.slice(0, 3).join(", ") + (names.length > 3 ? ` and ${names.length - 3} more` : "");
}

/**
 * @param {string} axis
 * @param {number} x
 */
export function place(axis, x) {
  if (axis !== "time") return `${axis} ${number(x)}`;
  if (x < 120) return `${number(x)} s`;
  return x < 7200 ? `${number(x / 60)} min` : `${number(x / 3600)} h`;
}
