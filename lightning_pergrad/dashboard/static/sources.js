// The sources of the data: a table, the cosines between their mean gradients, and their curves.

import { Chart, Legend } from "./charts.js";
import { useAnswer } from "./server.js";
import { adjust, state } from "./state.js";
import { Card, Link, Note, Waiting, Zoom, abbreviator, colour, html, number, percent, tip, whole } from "./ui.js";

/** The charts have this many colours. The cosines are written out for up to this many sources. */
const [SHADES, WRITTEN] = [6, 12];
const NAME_ROOM = 28;

const signed = (share) => (share <= -0.005 ? `−${percent(-share)}` : percent(share));

/** Each column's title, its meaning, and how a value is written. */
const COLUMNS = {
  examples: ["Examples", "How many were measured", whole],
  tokens: ["Tokens", "How many tokens were targets", whole],
  loss: ["Loss", "The mean over the whole run", number],
  recent_loss: ["Recent loss", "The mean over the later part of the run", number],
  norm: ["Norm", "The geometric mean of its examples' gradient norms", number],
  noise_share: ["Noise", "Its share of the variance within the sources", percent],
  signal_share: ["Signal", "Its share of the mean gradient. One that pulls against it has less than none", signed],
};
const CHARTS = {
  loss: ["Loss", "The mean since the point before."],
  norm: ["Gradient norm", "The geometric mean since the point before."],
  noise_share: ["Share of the noise", "Of the variance within the sources."],
  noise_scale: ["Noise scale", "The batch size at which noise would equal signal, on that source alone."],
};

export function Sources({ subject, run }) {
  const answer = useAnswer("sources", subject, { drawn: state.drawn && JSON.stringify(state.drawn), from: state.from, to: state.to });
  if (!answer.value) return html`<${Waiting} answer=${answer} />`;
  const { sentence, rows, pictured, cosines, drawn, steps, curves } = answer.value;
  const short = abbreviator(rows.map(({ name }) => name), NAME_ROOM);
  const shown = drawn.flatMap((key, at) => (key ? [{ label: short(rows.find((row) => row.key === key).name), shade: colour(`run${at}`), values: curves[at] }] : []));
  return html`
    <div class="page sources">
      ${sentence && html`<section class="card alarm" role="status">${sentence}</section>`}
      <div class="mixture">
        <${Card} title="Sources" about="${sentence ? "" : "None stands out so far. "}Tick up to ${SHADES} for the charts.">
          <${Table} rows=${rows} drawn=${drawn} short=${short} hasSamples=${run.files.includes("samples.csv")} />
        <//>
        <${Card} title="Do they agree?" about="The cosines between their mean gradients. Below zero, a step on one raises the other's loss.">
          <${Cosines} names=${pictured} cosines=${cosines} short=${short} />
          ${pictured.length < rows.length && html`<${Note}>These are the ${pictured.length} largest of ${whole(rows.length)} sources.<//>`}
        <//>
      </div>
      <div class="pair">${Object.keys(CHARTS).map((curve) => html`<${Curves} key=${curve} curve=${curve} steps=${steps} shown=${shown} />`)}</div>
    </div>`;
}

function noiseScale({ noise_scale: scale, noise_scale_low: low, noise_scale_high: high }) {
  if (scale !== null) return html`${number(scale)} <span class="note">(${number(low)} to ${number(high)})</span>`;
  return low === null ? "–" : `at least ${number(low)}`;
}

function Table({ rows, drawn, short, hasSamples }) {
  const keys = Object.keys(COLUMNS).filter((key) => rows.some((row) => row[key] !== null));
  // A source keeps its colour while others come and go.
  const free = drawn.includes("") ? drawn.indexOf("") : drawn.length;
  const toggle = (key) => adjust({ drawn: drawn.includes(key) ? drawn.with(drawn.indexOf(key), "") : drawn.toSpliced(free, 1, key) });
  const line = (row) => {
    const place = drawn.indexOf(row.key);
    const samples = { view: "samples", cause: "all", group: row.key, search: "", sort: null, rows: null, sample: null };
    return html`
      <tr key=${row.key} class=${row.stands_out ? "standout" : ""}>
        <td class="group" title=${row.name}>
          <label><input type="checkbox" checked=${place >= 0} disabled=${place < 0 && free >= SHADES} style="accent-color: var(--run${place})" onChange=${() => toggle(row.key)} />${short(row.name)}</label>
        </td>
        ${keys.map((key) => html`<td>${row[key] === null ? "–" : COLUMNS[key][2](row[key])}</td>`)}
        <td>${noiseScale(row)}</td>
        ${hasSamples && html`<td><${Link} to=${samples} aria-label="Samples of ${row.name}">${row.suspects === null ? "show" : whole(row.suspects)} →<//></td>`}
      </tr>`;
  };
  return html`
    <div class="scroll">
      <table>
        <thead>
          <tr>
            <th class="group">Source</th>
            ${keys.map((key) => html`<th title=${COLUMNS[key][1]}>${COLUMNS[key][0]}</th>`)}
            <th title="With its 95% interval">Noise scale</th>
            ${hasSamples && html`<th title="Its samples that have a cause">Suspects</th>`}
          </tr>
        </thead>
        <tbody>${rows.map(line)}</tbody>
      </table>
    </div>`;
}

function Cosines({ names, cosines, short }) {
  const isWritten = names.length <= WRITTEN;
  const cell = (row) => (value, column) => {
    const words = value === null ? "too little data to tell" : value.toFixed(2).replace("-", "−");
    const lines = [`${names[row]} and ${names[column]}`, words];
    const style = value === null ? "" : `background: color-mix(in srgb, var(${value < 0 ? "--flag" : "--accent"}) ${Math.round(62 * Math.abs(value))}%, var(--page))`;
    return html`
      <span class="patch ${value === null ? "unknown" : ""}" role="img" aria-label=${lines.join(": ")} style=${style} onMouseMove=${(event) => tip(event, lines)} onMouseLeave=${() => tip()}>
        ${isWritten && value !== null && words}
      </span>`;
  };
  const label = (name, kind = "") => html`<span class="name ${kind}" title=${name}>${short(name)}</span>`;
  return html`
    <div class="cosines ${isWritten ? "" : "small"}" style="--count: ${names.length}">
      ${cosines.map((values, row) => [label(names[row]), values.map(cell(row))])}
      <span />${names.map((name) => label(name, names.length > 5 ? "upright" : "below"))}
    </div>
    ${cosines.flat().includes(null) && html`<div class="key"><span class="swatch"><i class="unknown" />too little data to tell</span></div>`}`;
}

function Curves({ curve, steps, shown }) {
  const [title, about] = CHARTS[curve];
  const lines = shown.map(({ label, shade, values }) => ({ label, steps, values: values[curve], stroke: shade, width: 1.75 }));
  const chart = html`<${Chart} label=${title} lines=${lines} height=${200} zooms /><${Legend} entries=${shown.map(({ label, shade }) => ["line", shade, label])} />`;
  const isBlank = !lines.some(({ values }) => values.some((value) => value > 0));
  return html`<${Card} title=${title} about=${about}><${Zoom} />${isBlank ? html`<div class="blank">Nothing above zero is known.</div>` : chart}<//>`;
}
