// Where the data come from: the server, or the page itself if it was saved.

import { byId } from "page/dom.js";

/** @type {{view: string, saved?: Saved}} */
export const start = JSON.parse(byId("data").textContent ?? "");
const { saved } = start;

const RUNS_OF_A_REQUEST = 50; // Proxies limit the length of an address.

/**
 * @param {string} part
 * @param {Record<string, string | number | string[]>} query
 */
async function ask(part, query) {
  const token = new URLSearchParams(location.search).get("token");
  const address = new URLSearchParams({ part, ...(token && { token }) });
  for (const [name, values] of Object.entries(query)) {
    for (const value of [values].flat()) address.append(name, String(value));
  }
  const response = await fetch(`?${address}`);
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

/**
 * @param {string} cursor
 * @returns {Promise<Update>}
 */
export async function poll(cursor) {
  return saved ? { ...saved, cursor: "", reading: 0 } : ask("state", { cursor });
}

/**
 * @param {Run} run
 * @returns {Promise<Details>}
 */
export async function detailsOf(run) {
  return saved ? saved.details[run.id] : ask("details", { run: run.id });
}

/**
 * @param {Run} run
 * @param {string} key
 * @returns {Promise<MediaSteps>}
 */
export async function mediaSteps(run, key) {
  return saved ? saved.media[run.id][key] : ask("steps", { run: run.id, key });
}

/**
 * @param {Run} run
 * @param {string} key
 * @param {number} index
 * @returns {Promise<MediaItem>}
 */
export async function mediaItem(run, key, index) {
  return saved ? saved.media[run.id][key].items[index] : ask("item", { run: run.id, key, index });
}

/** The curves of one key. It keeps what it has, and asks only for the rest. */
export class Curves {
  /** @type {Map<string, {sign: string, have: string, curve: Curve}>} */
  #known = new Map();

  /** @param {string} key */
  constructor(key) {
    this.key = key;
  }

  /**
   * @param {Run[]} runs
   * @param {number} most points for each
   * @param {Zoom | null} zoom
   */
  async of(runs, most, zoom) {
    /** @param {Run} run */
    const signOf = (run) => (saved ? "" : JSON.stringify([run.version, most, zoom]));
    const stale = runs.filter((run) => this.#known.get(run.id)?.sign !== signOf(run));
    for (let first = 0; first < stale.length; first += RUNS_OF_A_REQUEST) {
      const ids = stale.slice(first, first + RUNS_OF_A_REQUEST).map((run) => run.id);
      const have = ids.map((id) => this.#known.get(id)?.have ?? "");
      /** @type {Packed[]} */
      const answers = saved
        ? ids.map((id) => saved.curves[id][this.key])
        : await ask("curves", { key: this.key, run: ids, have, most, ...zoom });
      for (const [index, packed] of answers.entries()) {
        const curve = unpacked(packed, this.#known.get(ids[index])?.curve);
        this.#known.set(ids[index], { sign: signOf(stale[first + index]), have: packed.have, curve });
      }
    }
    return new Map(runs.map((run) => [run.id, /** @type {Curve} */ (this.#known.get(run.id)?.curve)]));
  }
}

/**
 * @param {Packed} packed
 * @param {Curve | undefined} earlier
 * @returns {Curve}
 */
function unpacked({ columns, kept, rows }, earlier) {
  const text = atob(rows);
  const bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  const numbers = new Float64Array(bytes.buffer);
  const entries = columns.map((name, column) => {
    const values = earlier?.[name]?.slice(0, kept) ?? [];
    for (let index = column; index < numbers.length; index += columns.length) values.push(numbers[index]);
    return [name, values];
  });
  return Object.fromEntries(entries);
}
