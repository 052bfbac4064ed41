// Tabs, search and the map. All that it shows comes from the tables, and is set as text.
"use strict";

const all = (selector) => [...document.querySelectorAll(selector)];
const [search, found, chart, map] = ["search", "found", "chart", "map"].map((id) =>
  document.getElementById(id),
);
const sumOf = (numbers) => numbers.reduce((a, b) => a + b, 0);
const tiles = new Map();
const words = new Map(all("tbody tr").map((row) => [row, wordsOf(row)]));
let panel = "0";

function wordsOf(row) {
  return [...row.querySelectorAll("td, li, div")].map((x) => x.textContent).join(" ").toLowerCase();
}

function rows() {
  return all(`[data-panel="${panel}"] tbody tr`);
}

// A squarified treemap: fill strips along the shorter side while their tiles get squarer.
function layOut(sizes, [left, top, width, height]) {
  const scale = (width * height) / sumOf(sizes);
  const areas = sizes.map((size) => size * scale);
  const boxes = [];
  let [x, y] = [0, 0];
  while (boxes.length < areas.length) {
    const start = boxes.length;
    const isColumn = width - x > height - y;
    const side = isColumn ? height - y : width - x;
    const worst = (sum, last) =>
      Math.max((side * side * areas[start]) / (sum * sum), (sum * sum) / (side * side * last));
    let [end, sum] = [start + 1, areas[start]];
    while (end < areas.length && worst(sum + areas[end], areas[end]) <= worst(sum, areas[end - 1])) {
      sum += areas[end++];
    }
    const depth = sum / side;
    let along = 0;
    for (const length of areas.slice(start, end).map((area) => area / depth)) {
      boxes.push(isColumn ? [x, y + along, depth, length] : [x + along, y, length, depth]);
      along += length;
    }
    [x, y] = isColumn ? [x + depth, y] : [x, y + depth];
  }
  return boxes.map(([x, y, ...extents]) => [left + x, top + y, ...extents]);
}

// As much of a name's end as fits, since that is where names differ.
function linesOf(name, columns, most) {
  const parts = name.split(/(?<=\/|[^.]\.)(?![.\d])/);
  for (let start = Math.max(0, parts.length - 32); start < parts.length; start++) {
    const lines = [];
    for (const part of [(start ? "…" : "") + parts[start], ...parts.slice(start + 1)]) {
      const joins = lines.length && lines.at(-1).length + part.length <= columns;
      lines.push(joins ? lines.pop() + part : part);
    }
    if (lines.length <= most) return lines;
  }
  return [];
}

function tileFor(row, share, [left, top, width, height]) {
  const tile = document.createElement("button");
  const figure = share < 0.0005 ? "<0.1%" : `${(100 * share).toFixed(1)}%`;
  tile.className = `tile ${row.dataset.status}`;
  tile.title = `${row.dataset.name}\n${figure}, ${row.dataset.status}`;
  tile.tabIndex = -1; // the tables say it all
  for (const [side, pixels] of Object.entries({ left, top, width, height })) {
    tile.style[side] = `${pixels}px`;
  }
  if (width > 52 && height > 24) {
    const lines = linesOf(row.dataset.name, (width - 14) / 7, Math.floor((height - 28) / 16));
    for (const [at, text] of [figure, ...lines].entries()) {
      tile.appendChild(document.createElement(at ? "bdi" : "strong")).textContent = text;
    }
  }
  tile.addEventListener("click", () => {
    all("tr.chosen").forEach((other) => other.classList.remove("chosen"));
    row.classList.add("chosen");
    row.hidden = false;
    row.scrollIntoView({ block: "center" });
  });
  return tile;
}

function draw() {
  const choices = all("[name=measure]");
  for (const choice of choices) {
    choice.disabled = !rows().some((row) => Number(row.dataset[choice.value]) > 0);
  }
  const usable = choices.filter((choice) => !choice.disabled);
  const measure = usable.find((choice) => choice.checked) ?? usable[0];
  tiles.clear();
  chart.hidden = !measure;
  if (measure) {
    measure.checked = true;
    const sizeOf = (row) => Number(row.dataset[measure.value] ?? 0);
    const shown = rows().filter(sizeOf).sort((a, b) => sizeOf(b) - sizeOf(a));
    const weigh = (among) => sumOf(among.map(sizeOf));
    const regions = [...new Set(shown.map((row) => row.dataset.status))]
      .map((status) => shown.filter((row) => row.dataset.status === status))
      .sort((a, b) => weigh(b) - weigh(a));
    const total = weigh(shown);
    layOut(regions.map(weigh), [0, 0, map.clientWidth, map.clientHeight]).forEach((region, at) => {
      const boxes = layOut(regions[at].map(sizeOf), region);
      regions[at].forEach((row, n) => tiles.set(row, tileFor(row, sizeOf(row) / total, boxes[n])));
    });
  }
  map.replaceChildren(...tiles.values());
  filter();
}

function filter() {
  const terms = search.value.toLowerCase().split(/\s+/).filter(Boolean);
  // "matched" is also the end of "unmatched".
  const has = (text, term) =>
    (term === "matched" ? text.replaceAll("unmatched", "") : text).includes(term);
  const current = rows();
  for (const row of current) {
    row.hidden = !terms.every((term) => has(words.get(row), term));
    tiles.get(row)?.classList.toggle("faded", row.hidden);
  }
  const count = current.filter((row) => !row.hidden).length;
  found.textContent = terms.length ? `${count} of ${current.length} rows` : "";
}

function show(chosen) {
  panel = chosen;
  all("[data-panel]").forEach((x) => (x.hidden = x.dataset.panel !== panel));
  all("[data-shows]").forEach((x) => x.setAttribute("aria-pressed", x.dataset.shows === panel));
  draw();
}

all("[data-shows]").forEach((x) => x.addEventListener("click", () => show(x.dataset.shows)));
all("[name=measure]").forEach((x) => x.addEventListener("change", draw));
search.addEventListener("input", filter);
document.addEventListener("keydown", (event) => {
  if (event.key === "/" && document.activeElement !== search) {
    event.preventDefault();
    search.focus();
  }
});
document.querySelector(".controls").hidden = false;
show(panel);
new ResizeObserver(draw).observe(map);
