// Only what is near the screen is drawn, one thing after another, so that hundreds of charts cost no more than a few.

/** @typedef {{draw(): Promise<void>, release?(): void}} Drawable */

/** @type {WeakMap<Element, Drawable>} */
const drawables = new WeakMap();
/** @type {Set<Element>} */
const near = new Set();
/** @type {Set<Element>} */
const waiting = new Set();
let isDrawing = false;

const observer = new IntersectionObserver(
  (entries) => {
    for (const { target, isIntersecting } of entries) {
      if (isIntersecting) near.add(target);
      if (isIntersecting || near.delete(target)) waiting.add(target);
    }
    drawWaiting();
  },
  { rootMargin: "400px" },
);

/**
 * @param {Element} node
 * @param {Drawable} drawable `draw` has to be quick if nothing has changed
 */
export function drawWhenNear(node, drawable) {
  drawables.set(node, drawable);
  observer.observe(node);
}

export function redrawNear() {
  for (const node of near) waiting.add(node);
  drawWaiting();
}

async function drawWaiting() {
  if (isDrawing) return;
  isDrawing = true;
  document.body.setAttribute("aria-busy", "true");
  // A set's loop also reaches what is added while it runs.
  for (const node of waiting) {
    waiting.delete(node);
    try {
      // A release waits its turn too. In the middle of a draw it would leave a blank that counts as drawn.
      if (near.has(node)) await drawables.get(node)?.draw();
      else drawables.get(node)?.release?.();
      node.querySelector(":scope > .error")?.remove();
    } catch (error) {
      showError(node, error);
    }
  }
  document.body.removeAttribute("aria-busy");
  isDrawing = false;
}

/**
 * What was drawn before stays, and the next change tries again.
 * @param {Element} node
 * @param {unknown} error
 */
function showError(node, error) {
  const line = node.querySelector(":scope > .error") ?? node.appendChild(document.createElement("p"));
  line.className = "error bad";
  line.textContent = `This couldn't be brought up to date: ${error instanceof Error ? error.message : error}`;
}
