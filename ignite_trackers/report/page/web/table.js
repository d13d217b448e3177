// Which run is best? The table of runs or of their groups, and its menus.

import { allColumns } from "page/columns.js";
import { byId, element, swatch, update } from "page/dom.js";
import { aboutFilter, filteredRuns } from "page/filter.js";
import { counted, digitsFor } from "page/format.js";
import { grouping, groupsOf, store, whyApart } from "page/runs.js";
import { allChosen, button, checkbox, chosen } from "page/view.js";

/**
 * @typedef {import("page/columns.js").Column} Column
 * @typedef {{name: string, colour: string, runs: Run[], remark?: string}} Row
 */

const byName = new Intl.Collator("en", { numeric: true }).compare;

export function drawTable() {
  const all = allColumns();
  const columns = all.filter(isShown);
  const leading = all.find((column) => column.best);
  const sorting = all.find(({ id }) => id === chosen("sort")) ?? (chosen("sort") === "name" ? undefined : leading);
  const isDescending = chosen("order") ? chosen("order") === "down" : sorting?.best === "highest";
  /** @type {(id: string, isSorted: boolean, isBestHigh: boolean, ...label: (Node | string | false)[]) => HTMLElement} */
  const heading = (id, isSorted, isBestHigh, ...label) => {
    const order = (isSorted ? !isDescending : isBestHigh) ? "down" : "up";
    const state = isSorted && (isDescending ? "descending" : "ascending");
    return element("th", { "aria-sort": state, scope: "col" }, button({ sort: id, order }, ...label));
  };
  const runs = filteredRuns();
  const nameHeading = heading("name", !sorting, false, grouping() ? "group" : "run");
  nameHeading.prepend(tick(runs, "all runs"));
  const headings = columns.map((column) => {
    const above = column.above !== undefined && element("small", {}, `${column.above} `);
    return heading(column.id, column === sorting, column.best === "highest", above, column.title);
  });
  const bodies = [...sections(runs)]
    .filter(([, rows]) => rows.length)
    .map(([title, rows]) => {
      const caption = title && element("tr", {}, element("th", { colspan: columns.length + 1 }, title));
      return element("tbody", {}, caption, rowElements(sorted(rows, sorting, isDescending), columns, !title));
    });
  const head = element("thead", {}, element("tr", {}, nameHeading, headings));
  const empty = store.runs.length > 0 && element("p", { class: "quiet" }, "No run passes the filter.");
  update(byId("table"), runs.length ? element("table", {}, head, bodies) : empty);
  update(byId("about-filter"), aboutFilter());
  drawMenus(all);
}

/** @param {Column} column */
function isShown({ id, isUsual }) {
  return allChosen("add").includes(id) || (isUsual && !allChosen("drop").includes(id));
}

/**
 * An early score says little, so a run that didn't finish never stands among those that did.
 * @param {Run[]} runs
 */
function sections(runs) {
  const isGrouped = grouping() !== null;
  const suffix = isGrouped ? ", and in no mean" : "";
  /** @type {Map<string, Row[]>} */
  const found = new Map([
    ["", []],
    [`Still going${suffix}`, []],
    [`Didn't finish${suffix}`, []],
  ]);
  const [ranked, stillGoing, unfinished] = found.values();
  for (const group of groupsOf(runs)) {
    const why = isGrouped ? "" : whyApart(group.runs[0]);
    const unticked = group.runs.filter(({ id }) => allChosen("hide").includes(id)).length;
    const ofCharts = unticked && unticked < group.runs.length ? `, ${group.runs.length - unticked} in the charts` : "";
    const remark = isGrouped ? counted(group.runs.length, "run") + ofCharts : "";
    if (group.runs.length && !why) ranked.push({ ...group, remark });
    for (const each of why ? [{ run: group.runs[0], why }] : group.apart) {
      const rows = each.why === "running" || !each.run.isRead ? stillGoing : unfinished;
      rows.push({ name: each.run.name, colour: group.colour, runs: [each.run] });
    }
  }
  return found;
}

/**
 * Rows without a value come last in either direction.
 * @param {Row[]} rows
 * @param {Column | undefined} column
 * @param {boolean} isDescending
 */
function sorted(rows, column, isDescending) {
  const keyed = rows.map((row) => ({ row, order: column ? column.cell(row.runs).order : row.name }));
  keyed.sort(({ order: a }, { order: b }) => {
    if (a === null || b === null) return Number(a === null) - Number(b === null);
    const difference =
      typeof a === "number" && typeof b === "number" ? Number(a > b) - Number(a < b) : byName(`${a}`, `${b}`);
    return isDescending ? -difference : difference;
  });
  return keyed.map(({ row }) => row);
}

/**
 * @param {Row[]} rows
 * @param {Column[]} columns
 * @param {boolean} isRanked whether the best of each column is set in bold
 */
function rowElements(rows, columns, isRanked) {
  const numbers = columns.map((column) =>
    rows.map((row) => column.cell(row.runs).order).filter((order) => typeof order === "number"),
  );
  const cells = columns.map((column, index) => {
    const digits = digitsFor(numbers[index]);
    return rows.map((row) => column.cell(row.runs, digits));
  });
  const leaders = columns.map(({ best }, index) => {
    const scores = numbers[index];
    return isRanked && best && scores.length > 1 ? (best === "lowest" ? Math.min : Math.max)(...scores) : undefined;
  });
  return rows.map((row, place) => {
    const remark = element("span", { class: "quiet" }, row.remark && ` (${row.remark})`);
    const name = element("td", { class: "text" }, tick(row.runs, "", swatch(row.colour), row.name, remark));
    const others = cells.map((ofColumn, index) => {
      const { order, content, title, style } = ofColumn[place];
      return element("td", { title, class: order === leaders[index] ? "leader" : style }, content);
    });
    return element("tr", {}, name, others);
  });
}

/**
 * The box that shows or hides these runs in the charts and the media.
 * @param {Run[]} runs
 * @param {string} spoken its name if it has no label
 * @param {(Node | string)[]} label
 */
function tick(runs, spoken, ...label) {
  const ids = runs.map(({ id }) => id);
  const hidden = new Set(allChosen("hide"));
  const isOn = ids.some((id) => !hidden.has(id));
  const box = checkbox(isOn, { hide: { [isOn ? "with" : "without"]: ids } }, ...label);
  if (spoken) box.firstElementChild?.setAttribute("aria-label", spoken);
  return box;
}

/** @param {Column[]} columns */
function drawMenus(columns) {
  const names = grouping();
  const isOver = Boolean(chosen("over"));
  const groups = store.settings.map((name) => {
    const isOn = Boolean(names?.includes(name));
    const others = (names ?? []).filter((each) => each !== name);
    return checkbox(isOn, { over: null, group: isOn ? others : [...others, name] }, name);
  });
  const choices = columns.map((column) => {
    const ids = [column.id];
    const [joined, left] = isShown(column) ? ["drop", "add"] : ["add", "drop"];
    const changes = { [joined]: { with: ids }, [left]: { without: ids } };
    return checkbox(
      isShown(column),
      changes,
      column.title,
      element("span", { class: "quiet" }, column.above && ` ${column.above}`),
    );
  });
  /** @type {(title: string, items: HTMLElement[]) => HTMLElement} */
  const menu = (title, items) =>
    element(
      "details",
      { class: "menu", hidden: !items.length },
      element("summary", {}, title),
      element("div", {}, items),
    );
  const isUnfinished = Boolean(chosen("unfinished"));
  const hasUnfinished = store.runs.some((run) => run.status !== "finished");
  update(
    byId("menus"),
    menu("Columns", choices),
    menu("Group by", groups),
    store.runs.length > 1 &&
      checkbox(isOver, { over: isOver ? null : 1, group: null }, `mean over ${store.sweep.over.name}`),
    store.runs.length > 1 &&
      hasUnfinished &&
      checkbox(isUnfinished, { unfinished: isUnfinished ? null : 1 }, "count unfinished runs"),
  );
}
