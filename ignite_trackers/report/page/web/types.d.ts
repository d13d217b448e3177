// The data that the Python modules beside this folder make.

/** JSON has no NaN or infinity, so they come as text. */
type Float = number | string;

interface Sweep {
  runs: { id: string; name: string }[];
  settings: { name: string; values: (string | null)[] }[];
  /** The settings that all runs have alike. */
  shared: [name: string, value: string][];
  over: { name: string; others: string[] };
  scores: { key: string; best: "lowest" | "highest" | null }[];
  charts: ChartKeys[];
}

interface ChartKeys {
  title: string;
  keys: string[];
  isDiagnostic: boolean;
}

interface Finding {
  kind: string;
  message: string;
  curve: string | null;
  step: number | null;
}

type Which = "last" | "lowest" | "highest";

interface Summary {
  status: string;
  isRead: boolean;
  step: number | null;
  total: number | null;
  keys: string[];
  values: Record<string, Record<Which, [value: Float, step: number] | null>>;
  findings: Finding[];
  allClear: string;
  notes: string[];
  media: [key: string, sign: string][];
}

interface Run extends Summary {
  id: string;
  name: string;
  colour: string;
  /** It rises with each change. */
  version: number;
  settings: Map<string, string | null>;
}

interface Update {
  cursor: string;
  sweep: Sweep | null;
  runs: Record<string, Summary>;
  reading: number;
  notices: string[];
}

interface Details {
  outcome: string[][];
  texts: string[][];
  budget: { label: string; time: string; share: number; isWithin: boolean }[];
  wall: string;
  model: string[][];
  config: string[][];
  environment: string[][];
}

interface Packed {
  columns: string[];
  kept: number;
  rows: string;
  have: string;
}

/** A column for each name. `curves.py` says which there are. */
type Curve = Record<string, number[]>;

interface Zoom {
  axis: string;
  low: number;
  high: number;
  lead: number;
}

interface MediaFile {
  url: string;
  type: string;
  name: string;
}

interface MediaItem {
  step: number;
  caption: string | null;
  note?: string | null;
  text?: string;
  file?: MediaFile;
  legend?: [name: string, colour: string][];
  edges?: number[];
  counts?: number[];
  x?: Float[];
  y?: Float[];
  labels?: string[];
  isScatter?: boolean;
  columns?: string[];
  rows?: (string | MediaFile)[][];
}

interface Density {
  steps: number[];
  low: number;
  high: number;
  percents: number[][];
  badSteps: number[];
}

interface MediaSteps {
  steps: number[];
  density: Density | null;
}

interface Saved {
  time: number;
  sweep: Sweep;
  runs: Record<string, Summary>;
  details: Record<string, Details>;
  curves: Record<string, Record<string, Packed>>;
  media: Record<string, Record<string, MediaSteps & { items: MediaItem[] }>>;
  notices: string[];
}

// What the script makes of them.

/** Runs with the same settings, or one run. Those that are `apart` are in no mean. */
interface Group {
  name: string;
  colour: string;
  runs: Run[];
  apart: { run: Run; why: string }[];
}

interface Points {
  x: number[];
  y: number[];
}

/** What a plot draws. A mark stands at the top or the bottom edge, and a flag is a line from one to the other. */
interface Shapes {
  lines: (Points & { colour: string; alpha: number; width: number; dash: string })[];
  bands: (Points & { colour: string })[];
  boxes: { left: number; right: number; bottom: number; top: number; colour: string; alpha: number }[];
  dots: { x: number; y: number; colour: string }[];
  marks: { x: number; isAbove: boolean; colour: string }[];
  flags: { x: number; text: string; colour: string }[];
}

interface Frame {
  x: [number, number];
  y: [number, number];
  axis: string;
  isLog: boolean;
}

/** A line that can be read point by point. */
interface Readable extends Points {
  name: string;
  colour: string;
  figuresAt(index: number): string[];
}

/** Bokeh's own types come only with its npm package. */
// biome-ignore lint/suspicious/noExplicitAny: see above.
type Untyped = any;
declare const Bokeh: Untyped;
