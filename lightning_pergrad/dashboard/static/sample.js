// The chosen sample: what it looks like, its mark, its neighbours, and its history.

import { Chart, Legend } from "./charts.js";
import { Marking, known, rival, useMarkingKeys } from "./marking.js";
import { Preview, Thumbnail, isWide, whyNoPreview } from "./previews.js";
import { ask, useAnswer } from "./server.js";
import { go, state } from "./state.js";
import { CAUSES, Card, Id, Link, Note, Shares, Waiting, abbreviator, colour, html, number, percent, whole } from "./ui.js";

export const labelName = (label, names) => names?.[label] ?? String(label);

/** A sample's label, beside the one that the model suggests. */
export function Labels({ row, names }) {
  if (known(row.prediction)) {
    const [target, prediction] = [row.target, row.prediction].map(number);
    return html`<span class="labels" title="Its target is ${target}; the model predicts ${prediction}">${target} <span class="suggested">→ ${prediction}</span></span>`;
  }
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
  useMarkingKeys(review, answer.value?.row);
  if (!answer.value) return html`<${Waiting} answer=${answer} />`;
  const { sample, row, preview, similar, layers, flags } = answer.value;
  if (!row && !preview && !flags.length) return html`<${Card} title="Sample ${sample}" kind="detail" about="This run's table does not have it." />`;

  const { names } = review;
  const others = similar.filter((other) => other.sample !== row?.twin?.sample);
  const predicts = known(row?.prediction);
  const facts = row && [
    summary.causes.length > 0 && (CAUSES[row.cause] ?? "Ordinary"),
    row.group && `source ${row.group}`,
    `score ${number(row.score)}`,
    row.cause === "rare" && `rarity ${number(row.rarity)}`,
    row.cause === "input" && `oddness ${number(row.input_oddness)}`,
  ];
  const suggestion = known(rival(row)) && html`; the model suggests <strong class="suggested">${labelName(row.suggested_label, names)}</strong>${known(row.confidence) && ` (${percent(row.confidence)})`}`;
  return html`
    <${Card} title="Sample ${sample}" kind="detail" about=${facts?.filter(Boolean).join(" · ")}>
      <${Marking} row=${row} sample=${sample} review=${review} relabels=${known(row?.label) || !summary.causes.length} />
      ${known(row?.label) && html`<p>Labelled <strong>${labelName(row.label, names)}</strong>${suggestion}.</p>`}
      ${predicts && html`<${Regression} row=${row} usual=${summary.usual_targets} />`}
      ${preview ? html`<${Preview} shown=${predicts ? { ...preview, usual: null } : preview} />` : html`<${Note}>${whyNoPreview(review.run)}<//>`}
      <${Neighbours} title="Its duplicate" rows=${row?.twin ? [row.twin] : []} review=${review} />
      <${Neighbours} title="Similar samples" rows=${others} review=${review} />
      <${History} subject=${subject} shade=${review.run.shade} ...${answer.value} />
      ${layers.length > 0 && !flags.some(([, , norm]) => norm === null) && html`<h3>Layers, by share of its squared norm</h3><${Shares} pairs=${layers} />`}
    <//>`;
}

function Regression({ row: { target, prediction }, usual }) {
  const range = usual && ` Nine in ten targets lie between ${number(usual[0])} and ${number(usual[1])}.`;
  return html`<p>Its target is <strong>${number(target)}</strong>; the model predicts <strong class="suggested">${number(prediction)}</strong>.${range}</p>`;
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
