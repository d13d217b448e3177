"use strict";
// Users' text reaches the page only through textContent, and Plotly only through plainText.
const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const hiddenRuns = new Set();
const DASHES = ["solid", "dash", "dot", "dashdot"];
const CONFIG = { displaylogo: false, responsive: true, modeBarButtons: [["zoom2d", "pan2d", "resetScale2d", "toImage"]] };

function element(tag, text, className) {
  return Object.assign(document.createElement(tag), { textContent: text ?? "", className: className ?? "" });
}

function plainText(text) {
  return text.replace(/[&<>$%]/g, (character) => `&#${character.charCodeAt(0)};`);
}

function unpack(text) {
  return Array.from(new Float64Array(Uint8Array.from(atob(text), (character) => character.charCodeAt(0)).buffer));
}

function layout(xTitle, yTitle) {
  const colour = (name) => getComputedStyle(document.body).getPropertyValue(name).trim();
  const axis = (title) => ({ title: { text: plainText(title), standoff: 4 }, gridcolor: colour("--line"), zeroline: false, automargin: true, exponentformat: "e" });
  return {
    margin: { l: 8, r: 8, t: 24, b: 8 }, // The toolbar has the top.
    font: { color: colour("--text"), size: 11 },
    paper_bgcolor: colour("--paper"),
    plot_bgcolor: colour("--paper"),
    xaxis: { ...axis(xTitle), exponentformat: "SI" },
    yaxis: axis(yTitle),
    showlegend: false,
    hovermode: "closest",
    hoverlabel: { namelength: -1 },
    // On a phone a drag has to scroll the page. The toolbar turns zooming on.
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
  };
}

// The moving average of TensorBoard, with its correction for the first points.
function smoothed(values, weight) {
  let sum = 0;
  let total = 0;
  return values.map((value) => {
    if (!Number.isFinite(value)) return null;
    sum = sum * weight + value;
    total = total * weight + 1;
    return sum / total;
  });
}

function tracesOf(curve, dash, marks) {
  const axis = byId("axis").value;
  if (hiddenRuns.has(curve.run) || !(axis in curve.x)) return [];
  const run = data.runs[curve.run];
  const [x, y, steps] = [curve.x[axis], curve.y, curve.x.step].map(unpack);
  const weight = Number(byId("smoothing").value);
  const name = plainText(`${run.name} ${curve.phase}`.trim());
  const line = { color: run.colour, width: 1.5, dash };
  const faint = { x, mode: "lines", hoverinfo: "skip", connectgaps: true, showlegend: false };
  const traces = [];
  if (curve.band && data.runs.length - hiddenRuns.size === 1) {
    const fillcolor = run.colour.replace("hsl", "hsla").replace(")", ", 0.18)");
    traces.push({ ...faint, y: unpack(curve.band[0]), line: { width: 0 } });
    traces.push({ ...faint, y: unpack(curve.band[1]), line: { width: 0 }, fill: "tonexty", fillcolor });
  }
  if (weight) traces.push({ ...faint, y: smoothed(y, 0), line, opacity: 0.25 });
  const mode = y.length < 30 ? "lines+markers" : "lines";
  const hovertemplate = "%{y:.6~g} at %{x:,.6~r}";
  traces.push({ x, y: smoothed(y, weight), name, line, mode, connectgaps: true, hovertemplate, marker: { size: 5 } });
  const bad = x.filter((_, index) => !Number.isFinite(y[index]));
  if (bad.length) {
    const marker = { symbol: "x", color: run.colour, size: 7 };
    traces.push({ x: bad, y: bad.map(() => 0.97), yaxis: "y2", name, mode: "markers", marker, hovertemplate: "NaN or infinite at %{x}", showlegend: false });
  }
  for (const finding of curve.findings) {
    const after = steps.findIndex((step) => step >= finding.step);
    marks.push({ x: axis === "step" ? finding.step : x.at(after), text: plainText(finding.text), colour: run.colour });
  }
  return traces;
}

function drawChart(chart, plot) {
  const phases = [...new Set(chart.curves.map((curve) => curve.phase))];
  const marks = [];
  const traces = chart.curves.flatMap((curve) => tracesOf(curve, DASHES[phases.indexOf(curve.phase) % DASHES.length], marks));
  const options = layout(byId("axis").selectedOptions[0].textContent, "");
  options.yaxis.type = byId("log").checked ? "log" : "linear";
  options.yaxis2 = { overlaying: "y", range: [0, 1], visible: false, fixedrange: true };
  options.uirevision = byId("axis").value + options.yaxis.type;
  options.shapes = marks.map(({ x, colour }) => ({ type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, line: { color: colour, width: 1, dash: "dot" } }));
  options.annotations = marks.map(({ x, text, colour }, index) => ({ x, text, yref: "paper", y: 0.92 - (index % 6) * 0.09, xanchor: "right", showarrow: false, font: { color: colour } }));
  Plotly.react(plot, traces, options, CONFIG);
}

function mediaElement(url) {
  const tag = { "data:image": "img", "data:audio": "audio", "data:video": "video" }[url.slice(0, 10)];
  return Object.assign(document.createElement(tag), { src: url, controls: true, alt: "" });
}

function tableOf(item) {
  const table = element("table");
  table.insertRow().append(...item.columns.map((name) => element("th", name)));
  for (const cells of item.rows) {
    const row = table.insertRow();
    for (const cell of cells) row.insertCell().append(cell.url ? mediaElement(cell.url) : element("div", cell.text, cell.text.length > 20 ? "text" : ""));
  }
  const frame = element("div", "", "scroll");
  frame.append(table);
  return frame;
}

function drawMedia(media, body, label, index) {
  const item = media.items[index];
  const colour = data.runs[media.run].colour;
  label.textContent = `${data.runs.length > 1 ? `${data.runs[media.run].name}, ` : ""}step ${item.step.toLocaleString("en")}`;
  body.querySelectorAll(".plot").forEach((plot) => Plotly.purge(plot));
  body.replaceChildren();
  if (item.url) body.append(mediaElement(item.url));
  if (item.rows) body.append(tableOf(item));
  if (item.counts || item.labels) {
    const plot = body.appendChild(element("div", "", "plot"));
    const width = item.counts?.map((_, bin) => item.edges[bin + 1] - item.edges[bin]);
    const bars = { type: "bar", x: item.edges, y: item.counts, width, offset: 0, marker: { color: colour } };
    Plotly.react(plot, [item.counts ? bars : { x: item.x, y: item.y, line: { color: colour } }], layout(...(item.labels ?? ["", ""])), CONFIG);
  }
  if (item.text) body.append(element("p", item.text, "text"));
  for (const [name, hex] of item.legend ?? []) {
    const swatch = element("span", " ■ ");
    swatch.style.color = `#${hex}`;
    body.append(swatch, element("span", name));
  }
  if (item.caption) body.append(element("p", item.caption, "quiet"));
}

// A figure is drawn only while it is near the screen, so that hundreds cost no more than a few.
const figures = new Map();
const observer = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) figures.get(target).isNear = isIntersecting;
  drawStale();
}, { rootMargin: "200px" });

function drawStale() {
  const next = [...figures.values()].find((figure) => figure.isNear && figure.isStale);
  if (!next) return;
  next.isStale = false;
  next.draw();
  setTimeout(drawStale);
}

function addFigure(parent, title, keys, runs, parts, draw) {
  const figure = byId(parent).appendChild(element("figure"));
  figure.append(element("h3", title), ...parts);
  figures.set(figure, { keys: [title, ...keys].join("\n").toLowerCase(), runs, draw, isStale: true });
  observer.observe(figure);
}

function refresh() {
  const words = byId("search").value.toLowerCase().split(/\s+/);
  for (const [node, figure] of figures) {
    node.hidden = !words.every((word) => figure.keys.includes(word)) || figure.runs.every((run) => hiddenRuns.has(run));
    figure.isStale = true;
  }
  for (const node of document.querySelectorAll("[data-of-run]")) node.hidden = hiddenRuns.has(Number(node.dataset.ofRun));
  drawStale();
}

function sortRuns(header) {
  const sign = header.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  for (const other of header.parentElement.children) other.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const valueOf = (row) => row.cells[header.cellIndex].dataset.value ?? row.cells[header.cellIndex].textContent.trim();
  const isMissing = (value) => value === "" || value === "nan";
  const body = byId("runs").tBodies[0];
  body.append(...[...body.rows].sort((first, second) => {
    const [a, b] = [valueOf(first), valueOf(second)];
    return isMissing(a) - isMissing(b) || sign * (Number.isNaN(a - b) ? a.localeCompare(b, "en", { numeric: true }) : a - b);
  }));
}

for (const chart of data.charts) {
  const plot = element("div", "", "plot");
  const phases = [...new Set(chart.curves.map((curve) => curve.phase))];
  const title = phases.length > 1 ? `${chart.title} (${phases.map((phase, index) => `${phase}: ${DASHES[index % DASHES.length]}`).join(", ")})` : chart.curves[0].key;
  addFigure("charts", title, chart.curves.map((curve) => curve.key), chart.curves.map((curve) => curve.run), [plot], () => drawChart(chart, plot));
}
for (const media of data.media) {
  const [label, body, slider] = [element("figcaption", "", "quiet"), element("div"), element("input")];
  const last = media.items.length - 1;
  Object.assign(slider, { type: "range", max: last, value: last, hidden: !last, ariaLabel: "step" });
  const draw = () => drawMedia(media, body, label, Number(slider.value));
  slider.addEventListener("input", draw);
  addFigure("media", media.key, [], [media.run], [label, slider, body], draw);
  if (!media.items[last].counts && !media.items[last].labels) draw();
}
for (const option of [...byId("axis").options]) {
  if (option.value !== "step" && !data.charts.some((chart) => chart.curves.some((curve) => option.value in curve.x))) option.remove();
}
for (const box of document.querySelectorAll("#runs input")) {
  box.addEventListener("change", () => {
    hiddenRuns[box.checked ? "delete" : "add"](Number(box.value));
    refresh();
  });
}
for (const button of document.querySelectorAll("#runs th button")) button.addEventListener("click", () => sortRuns(button.parentElement));
byId("controls").addEventListener("input", refresh);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", refresh);
