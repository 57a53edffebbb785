// One spike: the step's examples, ranked, and the layers responsible.

import { Preview } from "./previews.js";
import { ask, useAnswer } from "./server.js";
import { OF_OPTIMIZER, state } from "./state.js";
import { Bar, Card, Link, Note, Shares, Waiting, abbreviator, counted, html, item, lastWrote, moveAmongItems, number, usePinned, who, whole } from "./ui.js";

const LISTED = 200;
/** Why a flag has no details, by the server's word for it. */
const LACKING = {
  pending: "Its details have not been written yet. They follow at the next logging step, unless the run was killed.",
  crowded: "Details are kept for the 100 most extreme outliers, and it is not among them.",
  unknown: "Details are kept for the 100 most extreme outliers. It is not among those that have been written.",
  lost: "Its details were not kept, as happens to a flag raised just before the checkpoint that a fit resumes from.",
};

export function Step({ subject, run }) {
  const answer = ask("overview", subject);
  const spikes = largestOfEachStep(answer.value?.flags ?? []);
  const step = state.step ?? answer.value?.blow_up?.step ?? spikes[0]?.step ?? null;
  usePinned(step !== state.step && { step });
  if (!answer.value) return html`<${Waiting} answer=${answer} />`;
  const { optimizer, optimizers, flags_elsewhere: elsewhere } = answer.value;
  const links = elsewhere.map(([other, count]) => html`<p><${Link} to=${{ ...OF_OPTIMIZER, optimizer: other }}>Optimizer ${other} has ${counted(count, "flag")}<//></p>`);
  if (step === null) {
    const about = "A flag takes a norm of three times the recent 99th percentile, or a norm that is not finite.";
    return html`<${Card} kind="empty" title="No example was flagged ${optimizers.length > 1 ? `for optimizer ${optimizer}` : "in this run"}" about=${about}>${links}<//>`;
  }

  const listed = spikes.filter((spike, rank) => rank < LISTED || spike.step === step);
  const entry = (spike, rank) => html`
    <div key=${spike.step} role="button" ...${item(spike.step === step, !rank && !spikes.some((other) => other.step === step), (move) => move({ step: spike.step, position: null }))}>
      <span>step ${whole(spike.step)}</span><span class="number">${number(spike.norm)}</span>
    </div>`;
  return html`
    <div class="panes three">
      <${Card} title="Spikes" kind="pane" about=${spikes.length > LISTED ? `The largest ${LISTED} of ${whole(spikes.length)}.` : "Largest norm first."}>
        <div class="spikes scroll" onKeyDown=${moveAmongItems}>${listed.map(entry)}</div>
        ${links}
      <//>
      <${Examples} subject=${subject} run=${run} step=${step} onset=${answer.value.blow_up} />
    </div>`;
}

function largestOfEachStep(flags) {
  const size = (norm) => norm ?? Number.MAX_VALUE;
  const largest = new Map();
  for (const [step, , , norm] of flags) if (!largest.has(step) || size(norm) > size(largest.get(step))) largest.set(step, norm);
  return Array.from(largest, ([step, norm]) => ({ step, norm })).sort((a, b) => size(b.norm) - size(a.norm));
}

function Examples({ subject, run, step, onset }) {
  const answer = useAnswer("step", subject, { step });
  if (!answer.value) return html`<${Waiting} answer=${answer} />`;
  const { examples, outliers, size, skipped } = answer.value;
  const isPending = answer.value.lacking === "pending";
  const lacking = isPending && !run.ended ? `${LACKING.pending} ${lastWrote(run)}` : LACKING[isPending ? "lost" : answer.value.lacking];
  const title = `Step ${whole(answer.value.step)}`;
  if (!examples.length) {
    const isAfter = onset && step >= onset.step;
    return html`
      <${Card} title=${title} about="No example was flagged at this step, so its examples were not kept.">
        ${isAfter && html`<p>${onset.words}</p>`}
        ${isAfter && step > onset.step && html`<${Link} to=${{ step: onset.step, position: onset.position }}>Open step ${whole(onset.step)}<//>`}
      <//>`;
  }

  const chosen = examples.find(({ position }) => position === state.position) ?? examples[0];
  const logs = examples.filter(({ norm }) => norm > 0).map(({ norm }) => Math.log10(norm));
  const high = Math.max(...logs);
  const low = Math.max(Math.min(...logs) - 0.3, high - 6);
  const short = abbreviator(examples.map(({ sample }) => sample), 22);
  const line = ({ position, sample, norm, flagged }, rank) => html`
    <tr key=${position} ...${item(position === chosen.position, false, (move) => move({ position }))}>
      <td class="extra">${rank + 1}</td><td class="sample" title=${sample}>${sample === null ? "unknown" : short(sample)}</td><td>${position}</td><td>${number(norm)}</td>
      <td class="wide"><${Bar} share=${norm === null ? 1 : (Math.log10(norm) - low) / (high - low)} kind=${flagged ? "flagged" : "plain"} /></td>
    </tr>`;
  const extent = size === null ? `Only its flags are shown. ${lacking}` : size > examples.length ? `The largest ${examples.length} of its ${whole(size)} examples.` : "Its examples, largest gradient first.";
  return html`
    <${Card} title=${title} kind="pane" about="${extent} ${skipped ? "The optimizer skipped this step." : ""}">
      <div class="scroll">
        <table onKeyDown=${moveAmongItems}>
          <thead><tr><th class="extra">Rank</th><th class="sample">Sample</th><th>Position</th><th>Norm</th><th class="wide">Log scale<span class="extra">, flagged in red</span></th></tr></thead>
          <tbody>${examples.map(line)}</tbody>
        </table>
      </div>
    <//>
    <${Culprit} run=${run} example=${chosen} outlier=${outliers.find(({ position }) => position === chosen.position)} lacking=${lacking} />`;
}

function Culprit({ run, example, outlier, lacking }) {
  const { sample, norm, flagged } = example;
  const other = !outlier?.preview && sample !== null && ask("tiles", { run: run.run, ids: JSON.stringify([sample]) }).value?.[0].preview;
  const against = outlier?.threshold && norm ? `, ${number(norm / outlier.threshold)} times the threshold` : "";
  const layers = () => {
    if (!flagged) return html`<${Note}>It was not flagged, so its layers were not kept.<//>`;
    if (!outlier) return html`<${Note}>${lacking}<//>`;
    if (!outlier.layers.length) return html`<${Note}>Layers are kept only for the largest few examples of a batch.<//>`;
    // What is not finite has no shares.
    return norm === null ? html`<${Note}>Those that were not finite include ${outlier.layers.map(([name]) => name).join(", ")}.<//>` : html`<${Shares} pairs=${outlier.layers} />`;
  };
  return html`
    <${Card} title=${who(example)} kind="detail" about="Its norm was ${number(norm)}${against}.">
      <${Preview} shown=${outlier?.preview ?? other} />
      ${other && html`<${Note}>This preview may be from another visit to the sample.<//>`}
      <h3>Layers responsible</h3>
      ${outlier?.first_layer && html`<p>The backward pass first turned ${norm === null ? "not finite" : "extreme"} at <strong>${outlier.first_layer}</strong>.</p>`}
      ${layers()}
      ${sample !== null && html`<${Link} to=${{ view: "samples", sample }}>Open this sample<//>`}
    <//>`;
}
