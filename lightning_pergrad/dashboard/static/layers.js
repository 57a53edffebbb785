// A heat map of layers over steps. Each row is a strip of pixels beside a label that folds.

import { card, choices, h, link, note, number, tip, whole } from "./dom.js";

const METRICS = { norm: "Norm", variance: "Variance", noise: "Noise scale" };
const EXPLANATIONS = {
  norm: "The root mean square of the examples' gradient norms in each layer. Click a module to fold or open it.",
  variance: "How much the examples' gradients differ in each layer. Click a module to fold or open it.",
  noise: "The batch size at which noise equals signal in each layer. Faded cells are lower bounds.",
};
// Samples of viridis (van der Walt and Smith, CC0).
const RAMP = [[68, 1, 84], [70, 50, 126], [54, 92, 141], [39, 127, 142], [31, 161, 135], [74, 193, 109], [160, 218, 57], [253, 231, 37]];
const WIDTH = 900;
const ROWS_AT_FIRST = 40;

export async function layers(app) {
  const { metric } = app.state;
  const { steps, rows, values } = await app.get("layers", { metric });
  const picker = choices(METRICS, metric, (metric) => app.go({ metric }));
  if (!rows.length) return card("Layers", EXPLANATIONS[metric], picker, note("This was not measured for any layer yet."));

  const cells = new Float32Array(Uint8Array.from(atob(values), (letter) => letter.charCodeAt(0)).buffer);
  const range = rangeOf(cells);
  const first = steps[0] - (steps[1] - steps[0] || 1);
  const span = steps.at(-1) - first;
  const columns = Array.from({ length: WIDTH }, (_, x) => steps.findIndex((step) => step >= first + (span * (x + 0.5)) / WIDTH));
  const open = (app.state.open ??= openAtFirst(rows));
  const map = h(".map");

  function strip(row, index) {
    const own = cells.subarray(index * steps.length, (index + 1) * steps.length);
    const canvas = h("canvas", { width: WIDTH, height: 1, onmouseleave: () => tip() });
    const shades = Array.from(own, (value) => shade(value, range));
    canvas.getContext("2d").putImageData(new ImageData(new Uint8ClampedArray(columns.flatMap((column) => shades[column])), WIDTH), 0, 0);
    canvas.onmousemove = (event) => {
      const column = columns[Math.max(0, Math.min(WIDTH - 1, Math.floor((event.offsetX / canvas.clientWidth) * WIDTH)))];
      const value = own[column];
      const said = Number.isNaN(value) ? "not measured" : value < 0 || Object.is(value, -0) ? `at least ${number(-value)}` : number(value);
      tip(event, [row.path, `step ${whole(steps[column])}`, `${METRICS[metric]}: ${said}`]);
    };
    return canvas;
  }

  function label(row) {
    const above = rows[row.parent]?.path;
    const own = above && row.path.startsWith(`${above}.`) ? row.path.slice(above.length + 1) : row.path;
    const name = above && /^\d+$/.test(own) ? `${above.split(".").at(-1)}.${own}` : own;
    const properties = { title: row.path, style: `padding-left: ${14 * ancestors(rows, row).length}px` };
    if (row.layers === 1) return h("span.name.leaf", properties, name);
    const onclick = () => redraw(() => open.delete(row.path) || open.add(row.path));
    return h("button.name.module", { ...properties, onclick, ariaExpanded: String(open.has(row.path)) }, name, h("small", ` ${row.layers} layers`));
  }

  function redraw(change = () => {}) {
    change();
    const shown = [...rows.entries()].filter(([, row]) => ancestors(rows, row).every(({ path }) => open.has(path)));
    map.style.setProperty("--row", `${Math.max(16, Math.min(44, 520 / shown.length))}px`);
    map.replaceChildren(...shown.flatMap(([index, row]) => [label(row), strip(row, index)]), h("span.foot"), axis(first, span));
  }
  redraw();

  const folds = rows.some((row) => row.layers > 1) && [
    link("Open all", () => redraw(() => rows.forEach(({ path }) => open.add(path)))),
    link("Fold all", () => redraw(() => open.clear())),
  ];
  const ramp = h("span.ramp", { style: `background: linear-gradient(to right, ${RAMP.map((rgb) => `rgb(${rgb})`)})` });
  const key = h("span.key", `${METRICS[metric]} (log scale)`, h("span", number(range[0])), ramp, h("span", number(range[1])));
  return card("Layers", EXPLANATIONS[metric], h(".toolbar", picker, folds, key), map);
}

const ancestors = (rows, row) => (row.parent < 0 ? [] : [...ancestors(rows, rows[row.parent]), rows[row.parent]]);

/** Open whole levels of the tree for as long as the map fits on a screen. */
function openAtFirst(rows) {
  const depths = rows.map((row) => ancestors(rows, row).length);
  const fits = (depth) => depths.filter((other) => other <= depth + 1).length <= ROWS_AT_FIRST;
  return new Set(rows.filter((_, index) => fits(depths[index])).map(({ path }) => path));
}

/** A few extreme cells must not take the colours from all the others. */
function rangeOf(cells) {
  const sizes = cells.map(Math.abs).filter((size) => size > 0 && size < Infinity).sort();
  const [low, high] = [0.01, 0.995].map((share) => sizes[Math.floor(share * sizes.length)] ?? 1);
  return [low, Math.max(high, 2 * low)];
}

function shade(value, [low, high]) {
  if (Number.isNaN(value)) return [0, 0, 0, 0];
  const at = Math.max(0, Math.min(0.9999, Math.log(Math.abs(value) / low) / Math.log(high / low))) * (RAMP.length - 1);
  const [from, to] = RAMP.slice(Math.floor(at));
  return [...from.map((channel, index) => channel + (to[index] - channel) * (at % 1)), value < 0 || Object.is(value, -0) ? 110 : 255];
}

function axis(first, span) {
  const power = 10 ** Math.max(0, Math.floor(Math.log10(span / 8)));
  const gap = power * [1, 2, 5, 10].find((digit) => span / (digit * power) <= 8);
  const marks = [];
  for (let step = Math.max(0, Math.ceil(first / gap) * gap); step <= first + span; step += gap) {
    marks.push(h("span", { style: `left: ${(100 * (step - first)) / span}%` }, whole(step)));
  }
  return h(".foot.steps", marks, h("em", "step"));
}
