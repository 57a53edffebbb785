// A heat map of layers over steps. Each row is a strip of pixels beside a label that folds.

import { useAnswer } from "./server.js";
import { adjust, go, state } from "./state.js";
import { Card, Choices, Note, Waiting, Zoom, html, number, tip, whole } from "./ui.js";
import { useLayoutEffect, useMemo, useRef } from "./vendor/preact-hooks.js";

const METRICS = { norm: "Norm", variance: "Variance", noise: "Noise scale" };
const EXPLANATIONS = {
  norm: "The root mean square of the examples' gradient norms in each layer.",
  variance: "How much the examples' gradients differ in each layer.",
  noise: "The batch size at which noise equals signal in each layer.",
};
/** The class and the words of each `Kind` in heat_map.py. The first two have a colour. */
const KINDS = [null, ["bound", "at least"], ["unknown", "not measured"], ["frozen", "frozen or unused"], ["zero", "zero"], ["frozen", "frozen or zero"], ["spoiled", "not finite"], ["early", "too early to tell"]];
// Samples of viridis (van der Walt and Smith, CC0).
const RAMP = [[68, 1, 84], [70, 50, 126], [54, 92, 141], [39, 127, 142], [31, 161, 135], [74, 193, 109], [160, 218, 57], [253, 231, 37]];
const WIDTH = 900;
const ROWS_AT_FIRST = 40;

export function Layers({ subject }) {
  const answer = useAnswer("layers", subject, { metric: state.metric, from: state.from, to: state.to });
  const map = useMemo(() => answer.value && decoded(answer.value), [answer.value]);
  if (!map) return html`<${Waiting} answer=${answer} />`;
  const { rows, metric } = map;
  const picker = html`<${Choices} options=${METRICS} chosen=${state.metric} choose=${(metric) => go({ metric })} />`;
  if (!rows.length) return html`<${Card} title="Layers">${picker}<${Note}>This was not measured for any layer yet.<//><//>`;

  const usual = openAtFirst(rows);
  const toggled = new Set(state.toggled);
  const isOpen = ({ path }) => usual.has(path) !== toggled.has(path);
  const toggle = ({ path }) => adjust({ toggled: [...toggled.symmetricDifference(new Set([path]))] });
  const modules = rows.filter((row) => row.layers > 1);
  const setAll = (open) => adjust({ toggled: modules.map(({ path }) => path).filter((path) => usual.has(path) !== open) });
  const shown = [...rows.entries()].filter(([, row]) => ancestors(rows, row).every(isOpen));
  const line = ([index, row]) => html`
    <div key=${row.path} class="line"><${Label} rows=${rows} row=${row} open=${isOpen(row)} toggle=${toggle} /><${Strip} map=${map} index=${index} /></div>`;
  return html`
    <${Card} title="Layers" kind="pane" about="${EXPLANATIONS[metric]} ${modules.length ? "Click a module to fold or open it." : ""}">
      <${Zoom} />
      <div class="toolbar">
        ${picker}
        ${modules.length > 0 && html`<button class="link" onClick=${() => setAll(true)}>Open all</button><button class="link" onClick=${() => setAll(false)}>Fold all</button>`}
        <${Key} map=${map} />
      </div>
      <div class="map scroll" style="--row: ${Math.max(18, Math.min(44, 480 / shown.length))}px">
        ${shown.map(line)}<span class="foot" /><${Axis} first=${map.first} span=${map.span} />
      </div>
    <//>`;
}

function decoded({ steps, rows, metric, ...packed }) {
  const bytes = (text) => Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));
  const [values, kinds] = [new Float32Array(bytes(packed.values).buffer), bytes(packed.kinds)];
  const first = steps[0] - (steps[1] - steps[0] || 1);
  const span = steps.at(-1) - first;
  const columns = Array.from({ length: WIDTH }, (_, x) => steps.findIndex((step) => step >= first + (span * (x + 0.5)) / WIDTH));
  return { steps, rows, metric, values, kinds, first, span, columns, range: rangeOf(values) };
}

function Key({ map: { metric, range, kinds } }) {
  const others = [...new Set(kinds)].sort().filter(Boolean).map((kind) => KINDS[kind]);
  const ramp = range && html`
    <span>${METRICS[metric]} (log scale)</span><span>${number(range[0])}</span>
    <span class="ramp" style="background: linear-gradient(to right, ${RAMP.map((rgb) => `rgb(${rgb})`).join()})" /><span>${number(range[1])}</span>`;
  return html`<div class="key">${others.map(([kind, words]) => html`<span class="swatch"><i class=${kind} />${words}</span>`)}${ramp}</div>`;
}

function Label({ rows, row, open, toggle }) {
  const above = rows[row.parent]?.path;
  const own = above && row.path.startsWith(`${above}.`) ? row.path.slice(above.length + 1) : row.path;
  const name = above && /^\d+$/.test(own) ? `${above.split(".").at(-1)}.${own}` : own;
  const style = `padding-left: ${14 * ancestors(rows, row).length}px`;
  if (row.layers === 1) return html`<span class="name" title=${row.path} style=${style}>${name}</span>`;
  return html`<button class="name module" title=${row.path} style=${style} aria-label=${row.path} aria-expanded=${open} onClick=${() => toggle(row)}>${name}<small> ${row.layers} layers</small></button>`;
}

/** Values are pixels. What is no value lies over them as a pattern with words, so that it cannot pass for a small one. */
function Strip({ map, index }) {
  const { steps, columns, range } = map;
  const [values, kinds] = [map.values, map.kinds].map((all) => all.subarray(index * steps.length, (index + 1) * steps.length));
  const canvas = useRef();
  useLayoutEffect(() => {
    const shades = Array.from(values, (value, column) => (kinds[column] > 1 ? [0, 0, 0, 0] : shade(value, range)));
    canvas.current.getContext("2d").putImageData(new ImageData(new Uint8ClampedArray(columns.flatMap((column) => shades[column])), WIDTH), 0, 0);
  }, [map, index]);

  const starts = [...columns.keys()].filter((x) => !x || kinds[columns[x]] !== kinds[columns[x - 1]]);
  const patch = (x, at) => {
    const [kind, words] = KINDS[kinds[columns[x]]] ?? [];
    const width = (starts[at + 1] ?? WIDTH) - x;
    return kind && html`<span class="patch ${kind}" style="left: ${(100 * x) / WIDTH}%; width: ${(100 * width) / WIDTH}%">${width > WIDTH / 6 && kind !== "bound" && html`<em>${words}</em>`}</span>`;
  };
  // Norms and variances are means over all steps since the column before.
  const when = (column) => {
    const since = map.metric === "noise" ? steps[column] : (steps[column - 1] ?? Math.max(-1, map.first)) + 1;
    return since < steps[column] ? `steps ${whole(since)} to ${whole(steps[column])}` : `step ${whole(steps[column])}`;
  };
  const describe = (event) => {
    const { left, width } = event.currentTarget.getBoundingClientRect();
    const column = columns[Math.max(0, Math.min(WIDTH - 1, Math.floor(((event.clientX - left) / width) * WIDTH)))];
    const said = [KINDS[kinds[column]]?.[1], kinds[column] < 2 && number(Math.abs(values[column]))].filter(Boolean).join(" ");
    tip(event, [map.rows[index].path, when(column), `${METRICS[map.metric]}: ${said}`]);
  };
  return html`<div class="strip" onMouseMove=${describe} onMouseLeave=${() => tip()}><canvas ref=${canvas} width=${WIDTH} height="1" />${starts.map(patch)}</div>`;
}

const ancestors = (rows, row) => (row.parent < 0 ? [] : [...ancestors(rows, rows[row.parent]), rows[row.parent]]);

/** Open whole levels of the tree for as long as the map fits on a screen. */
function openAtFirst(rows) {
  const depths = rows.map((row) => ancestors(rows, row).length);
  const fits = (depth) => depths.filter((other) => other <= depth + 1).length <= ROWS_AT_FIRST;
  return new Set(rows.filter((_, index) => fits(depths[index])).map(({ path }) => path));
}

/** A few extreme cells must not take the colours from all the others. */
function rangeOf(values) {
  const sizes = values.map(Math.abs).filter((size) => size > 0 && size < Infinity).sort();
  const [low, high] = [0.01, 0.995].map((share) => sizes[Math.floor(share * sizes.length)]);
  return sizes.length ? [low, Math.max(high, 2 * low)] : null;
}

function shade(value, [low, high]) {
  const at = Math.max(0, Math.min(0.9999, Math.log(Math.abs(value) / low) / Math.log(high / low))) * (RAMP.length - 1);
  const [from, to] = RAMP.slice(Math.floor(at));
  return [...from.map((channel, index) => channel + (to[index] - channel) * (at % 1)), 255];
}

function Axis({ first, span }) {
  const power = 10 ** Math.max(0, Math.floor(Math.log10(span / 8)));
  const gap = power * [1, 2, 5, 10].find((digit) => span / (digit * power) <= 8);
  const marks = [];
  for (let step = Math.max(0, Math.ceil(first / gap) * gap); step <= first + span; step += gap) {
    marks.push(html`<span style="left: ${(100 * (step - first)) / span}%">${whole(step)}</span>`);
  }
  return html`<div class="foot steps">${marks}<em>step</em></div>`;
}
