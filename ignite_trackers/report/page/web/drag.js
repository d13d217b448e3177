// A box that is dragged over a plot. Bokeh's own ignores a drag that begins after the button was held for a moment.

import { element } from "page/dom.js";

const LEAST_PIXELS = 15;

/** @typedef {[number, number] | null} Span in pixels from the node's corner, or null if it is too short to be meant */

/**
 * @param {HTMLElement} node
 * @param {(across: Span, down: Span) => void} done
 */
export function onDrag(node, done) {
  node.addEventListener("pointerdown", (first) => {
    // On a phone, a drag has to scroll the page.
    if (first.pointerType === "touch" || first.button !== 0) return;
    const start = placeIn(node, first);
    const box = node.appendChild(element("div", { class: "dragged", hidden: true }));
    const ending = new AbortController();
    const options = { signal: ending.signal, capture: true };
    /** @param {PointerEvent} event */
    const spansTo = (event) => placeIn(node, event).map((end, axis) => span(start[axis], end));
    /** @param {PointerEvent} event */
    const move = (event) => {
      const [across, down] = spansTo(event);
      const [left, right] = across ?? [0, node.clientWidth];
      const [top, bottom] = down ?? [0, node.clientHeight];
      box.hidden = !across && !down;
      box.style.inset = `${top}px ${node.clientWidth - right}px ${node.clientHeight - bottom}px ${left}px`;
    };
    /** @param {PointerEvent} event */
    const end = (event) => {
      ending.abort();
      box.remove();
      const [across, down] = spansTo(event);
      if (event.type === "pointerup" && (across || down)) done(across, down);
    };
    addEventListener("pointermove", move, options);
    addEventListener("pointerup", end, options);
    addEventListener("pointercancel", end, options);
  });
}

/**
 * @param {HTMLElement} node
 * @param {PointerEvent} event
 */
function placeIn(node, { clientX, clientY }) {
  const { left, top, width, height } = node.getBoundingClientRect();
  return [Math.min(Math.max(clientX - left, 0), width), Math.min(Math.max(clientY - top, 0), height)];
}

/**
 * @param {number} from
 * @param {number} to
 * @returns {Span}
 */
function span(from, to) {
  return Math.abs(to - from) < LEAST_PIXELS ? null : [Math.min(from, to), Math.max(from, to)];
}
