// The chosen sample: what it looks like, the buttons and keys that mark it, its neighbours, and its history.

import { Chart, Legend } from "./charts.js";
import { mark } from "./marks.js";
import { Preview, Thumbnail, isWide } from "./previews.js";
import { ask, useAnswer } from "./server.js";
import { go, state } from "./state.js";
import { CAUSES, Card, Id, Link, Note, Shares, Waiting, abbreviator, chooseItem, colour, html, number, percent, whole } from "./ui.js";
import { useLayoutEffect, useRef } from "./vendor/preact-hooks.js";

const KEYS = { k: "keep", d: "drop", r: "relabel", u: null };

const known = (value) => (value ?? null) !== null;

/** The class that the model prefers to the label, or null. */
const rival = (row) => (known(row?.suggested_label) && row.suggested_label !== row.label ? row.suggested_label : null);

export const labelName = (label, names) => names?.[label] ?? String(label);

/** A sample's label, beside the one that the model suggests. */
export function Labels({ row, names }) {
  if (!known(row.label)) return null;
  const [given, better] = [row.label, rival(row)].map((each) => known(each) && labelName(each, names));
  const title = `Labelled ${given}${better ? `; the model suggests ${better}` : ""}`;
  return html`<span class="labels" title=${title}><span class="name">${given}</span>${better && html` <span class="name suggested">→ ${better}</span>`}</span>`;
}

export function Mark({ sample, review: { marks, names } }) {
  const { action, label } = marks.get(sample) ?? {};
  return action && html`<span class="mark name ${action}">${action === "relabel" ? `now ${labelName(label, names)}` : action}</span>`;
}

export function Sample({ subject, review, summary }) {
  const answer = useAnswer("sample", { run: subject.run }, { id: state.sample });
  if (!answer.value) return html`<${Waiting} answer=${answer} />`;
  const { sample, row, preview, similar, layers, flags } = answer.value;
  if (!row && !preview && !flags.length) return html`<${Card} title="Sample ${sample}" kind="detail" about="This run's table does not have it." />`;

  const { names } = review;
  const others = similar.filter((other) => other.sample !== row?.twin?.sample);
  const pictured = others.filter((other) => other.preview);
  const facts = row && [
    summary.causes.length > 0 && (CAUSES[row.cause] ?? "Ordinary"),
    `score ${number(row.score)}`,
    row.cause === "rare" && `rarity ${number(row.rarity)}`,
    row.cause === "input" && `oddness ${number(row.input_oddness)}`,
  ];
  const suggestion = known(rival(row)) && html`; the model suggests <strong class="suggested">${labelName(row.suggested_label, names)}</strong>${known(row.confidence) && ` (${percent(row.confidence)})`}`;
  return html`
    <${Card} title="Sample ${sample}" kind="detail" about=${facts?.filter(Boolean).join(" · ")}>
      <${Marking} row=${row} sample=${sample} review=${review} relabels=${known(row?.label) || !summary.causes.length} />
      ${known(row?.label) && html`<p>Labelled <strong>${labelName(row.label, names)}</strong>${suggestion}.</p>`}
      ${preview ? html`<${Preview} shown=${preview} />` : html`<${Note}>Previews are kept for the top suspects of each cause.<//>`}
      <${Neighbours} title="Its duplicate" rows=${row?.twin ? [row.twin] : []} review=${review} />
      <${Neighbours} title="Similar samples" rows=${pictured.length > 2 ? pictured : others} review=${review} />
      <${History} subject=${subject} shade=${review.run.shade} ...${answer.value} />
      ${layers.length > 0 && !flags.some(([, , norm]) => norm === null) && html`<h3>Layers, by share of its squared norm</h3><${Shares} pairs=${layers} />`}
    <//>`;
}

/** Choose the listed sample after the chosen one. A duplicate may be listed twice. */
function moveOn() {
  const items = [...document.querySelectorAll(".samples [data-item]")];
  const chosen = items.filter((element) => element.dataset.sample === state.sample);
  if (chosen.length) chooseItem(items[items.indexOf(chosen.find((element) => element === document.activeElement) ?? chosen[0]) + 1]);
}

/** The buttons mark the sample that is shown. A key marks the chosen one, which may not have loaded yet, and moves on. */
function Marking({ row, sample, review: { run, marks, names, listed }, relabels }) {
  const { action, label } = marks.get(sample) ?? {};
  const picker = useRef();
  const set = (action, label) => row && mark(run, [row], action, label);
  const relabel = () => (known(rival(row)) ? set("relabel", rival(row)) : picker.current?.focus());
  const isClass = (value) => Number.isSafeInteger(value) && value >= 0;

  useLayoutEffect(() => {
    const onKey = (event) => {
      const action = KEYS[event.key.toLowerCase()];
      const chosen = sample === state.sample ? row : listed.get(state.sample);
      if (action === undefined || !chosen || event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input, select")) return;
      event.preventDefault();
      if (action === "relabel" && !known(rival(chosen))) return chosen === row && relabel();
      mark(run, [chosen], action, action === "relabel" ? rival(chosen) : null);
      if (action) moveOn();
    };
    addEventListener("keydown", onKey);
    return () => removeEventListener("keydown", onKey);
  });

  const button = (kind, title, act) =>
    html`<button class="action ${kind}" disabled=${!row} aria-pressed=${action === kind} aria-keyshortcuts=${title[0]} onClick=${() => (action === kind ? set(null) : act())}>${title}</button>`;
  const pick = ({ target }) => target.value !== "" && isClass(Number(target.value)) && set("relabel", Number(target.value));
  const leave = ({ key }) => ["Enter", "Escape"].includes(key) && document.querySelector(".samples [aria-current=true]")?.focus();
  const properties = { key: sample, ref: picker, "aria-label": "New label", onChange: pick, onKeyDown: leave };
  const classes = names
    ? html`<select ...${properties} value=${label ?? ""}><option value="" disabled>as…</option>${names.map((name, at) => html`<option value=${at}>${name}</option>`)}</select>`
    : html`<input ...${properties} key="${sample} ${label}" type="number" min="0" step="1" placeholder="as…" defaultValue=${label ?? ""} />`;
  return html`
    <div class="marking">
      ${button("keep", "Keep", () => set("keep"))}${button("drop", "Drop", () => set("drop"))}
      ${relabels && html`${button("relabel", "Relabel", relabel)}${classes}`}
    </div>
    <p class="note keys"><kbd>K</kbd> <kbd>D</kbd> ${relabels && html`<kbd>R</kbd> `}mark and move on · <kbd>U</kbd> unmarks</p>`;
}

function Neighbours({ title, rows, review }) {
  const wide = rows.some((row) => isWide(row.preview));
  const short = abbreviator(rows.map((row) => row.sample), wide ? 30 : 7);
  const tile = (row) => html`
    <${Link} key=${row.sample} class="tile" title=${row.sample} to=${{ sample: row.sample }}>
      <${Thumbnail} shown=${row.preview} /><${Labels} row=${{ label: row.label }} names=${review.names} />
      <${Id} name=${short(row.sample)} /><${Mark} sample=${row.sample} review=${review} />
    <//>`;
  return rows.length > 0 && html`<h3>${title}</h3><div class="gallery ${wide ? "broad" : ""}">${rows.map(tile)}</div>`;
}

function History({ subject, shade, history, flags }) {
  const visits = [...new Map([...history, ...flags.map(([step, , norm]) => [step, norm])])].sort(([a], [b]) => a - b);
  if (!visits.length) return null;
  const { steps = [], quantiles = [] } = ask("overview", subject).value ?? {};
  const lines = [
    { label: "norm", steps: visits.map(([step]) => step), values: visits.map(([, norm]) => norm), stroke: shade, width: 1.5, dots: true, reach: steps.length ? 1e4 : 0 },
    { label: "median of all", steps, values: quantiles[2] ?? [], stroke: colour("muted"), width: 1 },
  ];
  const points = flags.map(([step, optimizer, value]) => ({
    step,
    value,
    lines: () => [`flagged at step ${whole(step)}`, `norm: ${number(value)}`],
    choose: () => go({ view: "step", step, optimizer, position: null }),
  }));
  const entries = [["line", shade, "this sample"], ["thin", colour("muted"), "median of all"], points.length > 0 && ["dot", colour("flag"), "flagged"]];
  return html`<h3>Its gradient's norm at each visit</h3><${Chart} label="norm" lines=${lines} points=${points} height=${180} /><${Legend} entries=${entries} />`;
}
