// All that knows Bokeh. A plot is given shapes and a frame, and tells where the pointer is.

import { byId } from "page/dom.js";
import { onDrag } from "page/drag.js";

/**
 * @typedef {object} Listeners
 * @property {(x: number, y: number) => void} [point]
 * @property {(x: [number, number] | null, y: [number, number] | null) => void} [zoom] null for an axis that stays
 */

// A served page shows its table while the library still loads.
const library = new Promise((resolve) => {
  if ("Bokeh" in window) resolve(null);
  else byId("library").addEventListener("load", resolve);
}).then(() => Bokeh.logger.set_level("warn"));

/** @returns {Shapes} */
export function noShapes() {
  return { lines: [], bands: [], boxes: [], dots: [], marks: [], flags: [] };
}

/** @param {string} name */
function themeColour(name) {
  return getComputedStyle(document.body).getPropertyValue(name).trim();
}

/** @param {string} name */
const field = (name) => ({ field: name });

/** For each kind of shape: Bokeh's glyph, and its properties. `edge` is a second y axis from 0 to 1. */
const GLYPHS = {
  bands: [
    "patches",
    {
      xs: field("x"),
      ys: field("y"),
      fill_color: field("colour"),
      fill_alpha: 0.18,
      line_color: null,
      level: "underlay",
    },
  ],
  boxes: [
    "quad",
    {
      left: field("left"),
      right: field("right"),
      bottom: field("bottom"),
      top: field("top"),
      fill_color: field("colour"),
      fill_alpha: field("alpha"),
      line_color: null,
    },
  ],
  lines: [
    "multi_line",
    {
      xs: field("x"),
      ys: field("y"),
      line_color: field("colour"),
      line_alpha: field("alpha"),
      line_width: field("width"),
      line_dash: field("dash"),
    },
  ],
  dots: ["scatter", { x: field("x"), y: field("y"), size: 4, color: field("colour") }],
  marks: [
    "scatter",
    {
      x: field("x"),
      y: field("y"),
      size: 8,
      marker: field("marker"),
      color: field("colour"),
      line_width: 1.5,
      y_range_name: "edge",
    },
  ],
  poles: [
    "segment",
    {
      x0: field("x"),
      x1: field("x"),
      y0: 0,
      y1: 1,
      line_color: field("colour"),
      line_dash: "dotted",
      y_range_name: "edge",
    },
  ],
  flags: [
    "text",
    {
      x: field("x"),
      y: field("y"),
      text: field("text"),
      text_color: field("colour"),
      text_align: field("align"),
      text_font_size: "11px",
      y_range_name: "edge",
    },
  ],
  cursor: [
    "scatter",
    {
      x: field("x"),
      y: field("y"),
      size: 9,
      fill_color: null,
      line_color: field("colour"),
      line_width: 2,
      level: "overlay",
    },
  ],
};

export class Plot {
  /** @type {Untyped} */
  #figure = null;
  /** @type {Map<string, Untyped>} */
  #sources = new Map();
  #look = "";

  /**
   * @param {HTMLElement} node
   * @param {Listeners} listeners
   */
  constructor(node, listeners = {}) {
    this.node = node;
    this.listeners = listeners;
    if (listeners.zoom) onDrag(node, (across, down) => this.#zoomTo(across, down));
  }

  /**
   * @param {Shapes} shapes
   * @param {Frame} frame
   */
  async draw({ marks, flags, ...shapes }, frame) {
    await library;
    // Bokeh can't change an axis's scale once it is drawn.
    const look = `${frame.isLog} ${themeColour("--paper")}`;
    if (look !== this.#look) this.release();
    const isNew = !this.#figure;
    this.#look = look;
    this.#figure ??= this.#newFigure(frame);
    const figure = this.#figure;
    figure.x_range.setv({ start: frame.x[0], end: frame.x[1] });
    figure.y_range.setv({ start: frame.y[0], end: frame.y[1] });
    figure.xaxis.formatter = xFormatter(frame);
    figure.below[0].ticker.min_interval = frame.axis === "step" ? 1 : 0;
    for (const [kind, rows] of Object.entries(shapes)) this.#set(kind, rows);
    this.#set(
      "marks",
      marks.map((mark) => ({
        ...mark,
        y: mark.isAbove ? 0.97 : 0.03,
        marker: mark.isAbove ? "x" : "inverted_triangle",
      })),
    );
    this.#set("poles", flags);
    const middle = (frame.x[0] + frame.x[1]) / 2;
    this.#set(
      "flags",
      flags.slice(0, 6).map((flag, index) => ({
        ...flag,
        text: ` ${flag.text} `,
        y: 0.86 - index * 0.08,
        align: flag.x > middle ? "right" : "left",
      })),
    );
    if (isNew) await Bokeh.Plotting.show(figure, this.node);
    this.node.dataset.drawn = figure.id;
  }

  /** @param {Shapes["dots"]} points */
  showCursor(points) {
    if (this.#figure) this.#set("cursor", points);
  }

  release() {
    this.#figure?.document?.clear();
    this.node.replaceChildren();
    delete this.node.dataset.drawn;
    this.#figure = null;
    this.#sources.clear();
  }

  /**
   * A glyph is added when it is first needed, since each costs time.
   * @param {string} kind
   * @param {object[]} rows
   */
  #set(kind, rows) {
    const source = this.#sources.get(kind);
    const names = Object.keys(rows[0] ?? source?.data ?? {});
    const data = Object.fromEntries(names.map((name) => [name, rows.map((row) => Reflect.get(row, name))]));
    if (source) {
      source.data = data;
    } else if (rows.length) {
      const [glyph, properties] = Reflect.get(GLYPHS, kind);
      this.#sources.set(kind, new Bokeh.ColumnDataSource({ data, name: kind }));
      this.#figure[glyph]({ ...properties, source: this.#sources.get(kind) });
    }
  }

  /** @param {Frame} frame */
  #newFigure(frame) {
    const figure = Bokeh.Plotting.figure({
      tools: [],
      toolbar_location: null,
      sizing_mode: "stretch_both",
      x_range: frame.x,
      y_range: frame.y,
      y_axis_type: frame.isLog ? "log" : "linear",
      extra_y_ranges: { edge: new Bokeh.Range1d({ start: 0, end: 1 }) },
      extra_y_scales: { edge: new Bokeh.LinearScale() },
      background_fill_color: null,
      border_fill_color: null,
      outline_line_color: null,
      min_border_right: 20,
      min_border_left: 44,
      lod_threshold: null,
    });
    for (const axis of [figure.below[0], figure.left[0]]) {
      axis.setv({ axis_line_color: null, major_tick_line_color: null, minor_tick_line_color: null });
      axis.setv({ major_label_text_color: themeColour("--quiet"), major_label_standoff: 0 });
      axis.ticker.desired_num_ticks = 5;
    }
    figure.yaxis.formatter = new Bokeh.PrintfTickFormatter({ format: "%.9g" });
    figure.grid.grid_line_color = themeColour("--line");
    for (const name of ["mousemove", "tap"]) {
      figure.on_event(name, (/** @type {Untyped} */ event) => this.listeners.point?.(event.x, event.y));
    }
    return figure;
  }

  /**
   * @param {import("page/drag.js").Span} across
   * @param {import("page/drag.js").Span} down
   */
  #zoomTo(across, down) {
    if (!this.#figure) return;
    const { x_scale, y_scale } = Bokeh.index.get_one(this.#figure).frame;
    this.listeners.zoom?.(
      across && [x_scale.invert(across[0]), x_scale.invert(across[1])],
      down && [y_scale.invert(down[1]), y_scale.invert(down[0])],
    );
  }
}

/**
 * Millions are shortened, unless the ticks would then look alike.
 * @param {Frame} frame
 */
function xFormatter({ x: [low, high], axis }) {
  if (axis === "") return new Bokeh.PrintfTickFormatter({ format: "%.9g" });
  if (axis === "time" && high - low > 120 && low >= -high / 10)
    return new Bokeh.NumeralTickFormatter({ format: "00:00:00" });
  return new Bokeh.NumeralTickFormatter({
    format: high >= 1e5 && high - low > high / 50 ? "0.[000]a" : "0,0.[000000]",
  });
}
