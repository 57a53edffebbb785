// Is the gradient noisy, where, and which samples stand out?

import { BOTTOM, Chart, Legend, TOP } from "./charts.js";
import { Thumbnail } from "./previews.js";
import { ask, server, useAnswer } from "./server.js";
import { OF_OPTIMIZER, OF_RUN, go, state } from "./state.js";
import { CAUSES, Card, Link, Note, Shares, Waiting, Zoom, abbreviator, colour, counted, html, number, percent, who, whole } from "./ui.js";

export function Overview({ subject, run, others }) {
  const zoom = { from: state.from, to: state.to };
  const answer = useAnswer("overview", subject, zoom);
  if (!answer.value) return html`<${Waiting} answer=${answer} />`;
  const data = answer.value;
  // Another run is shown by the same optimizer if it has that one. Its whole curve stands in while a zoomed one loads.
  const withData = (other) => {
    const its = { run: other.name, optimizer: ask("optimizers", { run: other.name }).value?.includes(state.optimizer) ? state.optimizer : null };
    return { ...other, data: ask("overview", { ...its, ...zoom }).value ?? ask("overview", its).value };
  };
  const runs = [{ ...run, data }, ...others.map(withData).filter((other) => other.data)];
  const broken = data.verdict.kind === "not_finite";
  return html`
    <div class="page">
      <${Notices} data=${data} />
      <div class="answers">
        <${Verdict} verdict=${data.verdict} chosen=${data.status?.chosen} />
        <${Noisiest} data=${data} />
        <${broken ? Culprits : Suspects} data=${data} />
      </div>
      ${runs.length > 1 && html`<${Compared} runs=${runs} />`}
      <div class="pair"><${Norms} runs=${runs} /><${Noise} runs=${runs} /></div>
      <${Coverage} data=${data} />
    </div>`;
}

/** What these charts do not show: another optimizer's trouble, a blow-up that stayed finite, and the steps before a resume. */
function Notices({ data: { broken_elsewhere: broken, resumed, verdict, blow_up: onset } }) {
  const warning = ([optimizer, step]) => html`
    <p key=${optimizer} class="caution alarm" role="alert">
      The gradient of optimizer ${optimizer} has not been finite since step ${whole(step)}.${" "}
      <${Link} to=${{ ...OF_OPTIMIZER, optimizer }}>Open optimizer ${optimizer}<//>
    </p>`;
  const earlier = resumed && server.runs.find(({ folder }) => folder === resumed.from)?.run;
  const where = earlier ? html`<${Link} to=${{ ...OF_RUN, run: earlier, compare: null }}>${earlier}<//>` : "another folder";
  return html`
    ${broken.map(warning)}
    ${onset && verdict.step === null && html`<p class="caution">${onset.words} <${Link} to=${{ view: "step", step: onset.step, position: onset.position }}>Open step ${whole(onset.step)}<//></p>`}
    ${resumed && html`<p class="caution">This run was resumed at step ${whole(resumed.step)}. The curves and flags before that are in ${where}.</p>`}`;
}

const Verdict = ({ verdict: { kind, headline, detail, advice, notes, step, layer }, chosen }) => html`
  <${Card} title="How noisy is the gradient?" kind="verdict ${kind}">
    <p class="headline">${headline}</p>
    <${Note}>${[detail, layer && !detail.includes(layer) && `The backward pass first met it in ${layer}.`, ...notes, chosen < 1 && `This is about a chosen part, ${percent(chosen)} of the model.`].filter(Boolean).join(" ")}<//>
    ${advice && html`<p class="advice">${advice}</p>`}
    ${step !== null && html`<${Link} to=${{ view: "step", step, position: null }}>Open step ${whole(step)}<//>`}
  <//>`;

function Noisiest({ data: { noisiest, verdict } }) {
  const when = verdict.step === null ? "" : `, before step ${whole(verdict.step)}`;
  return html`
    <${Card} title="Where is the noise?">
      ${noisiest.length ? html`<${Shares} pairs=${noisiest} /><${Note}>Shares of the variance${when}.<//>` : html`<${Note}>No variance was measured${when}.<//>`}
      <${Link} to=${{ view: "layers", metric: noisiest.length ? "variance" : "norm" }}>All layers<//>
    <//>`;
}

function Tiles({ entries }) {
  const short = abbreviator(entries.map(({ name }) => name), 14);
  const tile = ({ name, preview, to }) =>
    html`<${Link} key=${name} class="mini" title=${name} to=${to}>${preview?.png && html`<${Thumbnail} shown=${preview} />`}<span class="name ${preview?.png ? "" : "tag"}">${short(name)}</span><//>`;
  return html`<div class="minis">${entries.map(tile)}</div>`;
}

function Suspects({ data: { suspects, causes } }) {
  const title = "Which samples need a look?";
  if (!suspects.length && !causes) return html`<${Card} title=${title} about="Samples are unknown in this run. Pass sample_id= to name them." />`;
  const found = Object.entries(causes ?? {}).filter(([, count]) => count > 0);
  const to = (change) => ({ view: "samples", cause: null, search: "", rows: null, sample: null, ...change });
  return html`
    <${Card} title=${title}>
      <${Tiles} entries=${suspects.map(({ sample, preview }) => ({ name: sample, preview, to: to({ sample }) }))} />
      ${causes && !found.length && html`<${Note}>None stands out.<//>`}
      <div class="counts">${found.map(([cause, count]) => html`<${Link} key=${cause} class="tag" to=${to({ cause })}>${CAUSES[cause]} <b>${whole(count)}</b><//>`)}</div>
      <${Link} to=${to()}>Review samples<//>
    <//>`;
}

/** Who is to blame for a gradient that is not finite. Most of a batch at once points to no one. */
function Culprits({ data: { verdict, flags, spoiled, blow_up: onset, usual_batch_size: batch } }) {
  const title = "Is a sample to blame?";
  const first = onset?.step ?? verdict.step;
  const before = html`<${Link} to=${{ from: Math.max(0, first - 50), to: Math.max(1, first - 1) }}>Zoom to the steps before<//>`;
  const isCulprit = ([step, , position, norm]) => step === first && (onset ? position === onset.position : norm === null);
  const found = flags.filter(isCulprit);
  if (onset && !found.length) return html`<${Card} title=${title} about=${onset.words}>${before}<//>`;
  if (!found.length) return html`<${Card} title=${title} about="No example was flagged at step ${whole(first)}.">${before}<//>`;
  if (found.length > Math.max(1, batch / 2)) {
    const about = `No one sample stands out: ${counted(found.length, "example")} of step ${whole(first)} were not finite at once. Look at the steps before it, and at the learning rate.`;
    return html`<${Card} title=${title} about=${about}>${before}<//>`;
  }
  const kept = (position) => spoiled.find((outlier) => outlier.position === position);
  const entry = ([step, sample, position]) => ({ name: sample ?? `position ${position}`, preview: kept(position)?.preview, to: { view: "step", step, position } });
  const layers = found.length === 1 && found[0][3] !== null ? (kept(found[0][2])?.layers ?? []) : [];
  return html`
    <${Card} title=${title}>
      <${Tiles} entries=${found.slice(0, 6).map(entry)} />
      <${Note}>${onset?.words ?? `${counted(found.length, "example")} flagged as not finite at step ${whole(first)}.`}<//>
      ${layers.length > 0 && html`<${Shares} pairs=${layers} />`}
      <${Link} to=${entry(found[0]).to}>Open its step<//>
    <//>`;
}

const Compared = ({ runs }) => html`
  <section class="card compared">
    ${runs.map(({ name, label, shade, data: { verdict, broken_elsewhere: [broken] } }) => html`
      <span key=${name} class="name" title=${name} style="color: ${shade}">${label}</span><strong>${verdict.headline}</strong>
      <span class="note">${verdict.detail}${broken && ` Its optimizer ${broken[0]} has not been finite since step ${whole(broken[1])}.`}</span>`)}
  </section>`;

/** For a chart: where each run stopped being finite. */
function brokenAmong(runs) {
  const broken = runs.filter(({ data }) => data.verdict.step !== null);
  return broken.map(({ label, shade, data: { verdict } }) => ({ step: verdict.step, ...(runs.length > 1 && { name: label, shade }) }));
}

function Norms({ runs }) {
  const [{ data, shade, label }, ...others] = runs;
  const median = others.length ? `median of ${label}` : "median";
  const { steps, quantiles, flags_elsewhere: elsewhere } = data;
  const looks = [
    // The smallest norms of a fitted model would squeeze the rest into the top of the chart.
    { label: "5%", reach: 10 },
    { label: "25%", reach: 10 },
    { label: median, width: 2 },
    { label: "75%" },
    { label: "95%" },
    { label: "largest", width: 0.75 },
  ];
  const hasBatch = data.grad_norm.some((norm) => norm > 0);
  const lines = [
    ...quantiles.map((values, index) => ({ ...looks[index], steps, values, stroke: shade })),
    { label: "batch gradient", steps, values: data.grad_norm, stroke: colour("muted"), width: 1, dash: [2, 3], reach: 100 },
    ...others.map((run) => ({ label: `median of ${run.label}`, steps: run.data.steps, values: run.data.quantiles[2], stroke: run.shade, width: 2 })),
  ];
  const bands = [{ between: [4, 0], fill: `${shade}26` }, { between: [3, 1], fill: `${shade}40` }];
  const points = data.flags.map(([step, sample, position, value]) => ({
    step,
    value,
    lines: () => [who({ sample, position }), `step ${whole(step)}`, `norm: ${number(value)}`],
    choose: () => go({ view: "step", step, position }),
  }));
  const entries = [
    ["line", shade, median],
    ["band", shade, "25–75% and 5–95%"],
    ["thin", shade, points.length ? "largest not flagged" : "largest"],
    hasBatch && ["dotted", colour("muted"), "batch gradient"],
    ["dot", colour("flag"), `flagged (${whole(points.length)}${elsewhere.length ? " in this optimizer" : ""})`],
    ...others.map((run) => ["line", run.shade, run.label]),
  ];
  return html`
    <${Card} title="Gradient norms" about="How large each example's gradient is. Click a flagged point to open its step; drag to zoom.">
      <${Zoom} />
      <${Chart} label="norm" lines=${lines} bands=${bands} points=${points} broken=${brokenAmong(runs)} zooms />
      <${Legend} entries=${entries} />
    <//>`;
}

/** A run's five lines: the ends of its interval, its scale, its lower bound where there is no scale, and its batch. */
function noiseLines({ label: name, shade: stroke, data: { steps, noise: [scale, lower, upper], batch_size: batch } }, several) {
  const label = (text) => (several ? `${text} (${name})` : text);
  // From zero to no end is no interval at all.
  const bounded = (values, end) => values.map((value, at) => (lower[at] === null || !(lower[at] || upper[at]) ? null : value || end));
  return [
    { label: label("at most"), steps, values: bounded(upper, TOP), stroke, reach: 4 },
    { label: label("at least"), steps, values: bounded(lower, BOTTOM), stroke, reach: 4 },
    { label: label("noise scale"), steps, values: scale, stroke, width: 2 },
    { steps, values: lower.map((value, at) => (scale[at] === null ? value : null)), stroke, width: 2, dash: [5, 4] },
    { label: label("batch size"), steps, values: batch, stroke: several ? stroke : colour("muted"), width: 1.5, dash: [2, 3] },
  ];
}

function Noise({ runs }) {
  const [{ data, shade }] = runs;
  const several = runs.length > 1;
  const about = "The batch size at which noise and signal are equal. Above the batch in use, noise dominates.";
  if (!several && data.verdict.kind === "withheld") return html`<${Card} title="Noise scale" about=${about}><p class="blank">${data.verdict.headline}</p><//>`;
  const bands = runs.map((run, at) => ({ between: [5 * at, 5 * at + 1], fill: `${run.shade}${several ? "24" : "33"}` }));
  const named = (run) => [["line", run.shade, run.label], ["dotted", run.shade, `its batch of ${whole(run.data.verdict.batch)}`]];
  const entries = several ? runs.flatMap(named) : [["line", shade, "noise scale"], ["dotted", colour("muted"), "batch size"]];
  const neutral = several ? colour("muted") : shade;
  const hasBound = runs.some(({ data: { noise } }) => noise[0].some((scale, at) => scale === null && noise[1][at] > 0));
  return html`
    <${Card} title="Noise scale" about=${about}>
      <${Chart} label="examples" lines=${runs.flatMap((run) => noiseLines(run, several))} bands=${bands} broken=${brokenAmong(runs)} zooms />
      <${Legend} entries=${[...entries, ["band", neutral, "95% interval"], hasBound && ["dashed", neutral, "only a lower bound"]]} />
    <//>`;
}

function Coverage({ data: { coverage, status } }) {
  const byReason = (pairs) => [...Map.groupBy(pairs, ([, reason]) => reason)].map(([reason, group]) => [reason, group.map(([name]) => name)]);
  const caveat = (kind, reason, names = []) => html`
    <li key="${kind} ${reason}">
      <strong>${kind}: </strong>${reason}.
      ${names.length > 0 && html`<details><summary>${names[0]}${names.length > 1 && ` and ${names.length - 1} more`}</summary>${names.join(", ")}</details>`}
    </li>`;
  const uncovered = Object.entries(status?.uncovered ?? {}).map(([name, [reason]]) => [name, reason]);
  const caveats = [
    ...byReason(uncovered).map(([reason, names]) => caveat("Not measured", reason, names)),
    ...(status?.coupled ?? []).map((reason) => caveat("Coupled, so the variance is approximate", reason)),
    ...byReason(Object.entries(status?.slow ?? {})).map(([reason, names]) => caveat("Exact but slow", `no rule for ${reason}`, names)),
    ...(status?.no_variance ? [caveat("No variance", status.no_variance)] : []),
  ];
  const isPart = status?.chosen < 1;
  const part = isPart ? `include= or exclude= chose ${percent(status.chosen)} of the trained parameters, and no number here includes the others. ` : "";
  const [those, each] = isPart ? ["chosen parameters", "chosen parameter"] : ["trained parameters", "trained parameter"];
  const about = part + (caveats.length || !status ? `The share of the ${those} that these numbers include.` : `Every ${each} is measured, and the examples do not interact.`);
  return html`<${Card} title="Coverage: ${Math.floor(coverage * 1000) / 10}%${isPart ? " of a chosen part" : ""}" about=${about}>${caveats.length > 0 && html`<ul class="caveats">${caveats}</ul>`}<//>`;
}
