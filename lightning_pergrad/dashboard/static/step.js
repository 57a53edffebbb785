// One spike: the step's examples, ranked, and the layers responsible.

import { bar, card, h, link, note, number, preview, shares, who, whole } from "./dom.js";

const LISTED = 200;

export async function step(app) {
  const spikes = largestOfEachStep((await app.overview()).flags);
  if (!spikes.length) return card("Step", null, note("No example was flagged in this run. A flag takes a norm of three times the recent 99th percentile, or one that is not finite."));

  const chosen = app.state.step ?? spikes[0].step;
  const { examples, outliers, size } = await app.get("step", { step: chosen });
  const example = examples.find(({ position }) => position === app.state.position) ?? examples[0];
  const entry = ({ step, norm }) =>
    h("button", { ariaPressed: String(step === chosen), onclick: () => app.go({ step, position: null }) }, h("span", `step ${whole(step)}`), h("span.number", number(norm)));
  const list = card("Spikes", spikes.length > LISTED ? `The largest ${LISTED} of ${whole(spikes.length)}.` : "Largest norm first.", h(".spikes.scroll", spikes.slice(0, LISTED).map(entry)));
  const extent = size === null ? "Only its flags were kept, as other steps were more extreme." : size > examples.length ? `The largest ${examples.length} of its ${whole(size)} examples.` : "Its examples, largest gradient first.";
  return h(
    ".three",
    list,
    card(`Step ${whole(chosen)}`, extent, h(".scroll", ranking(app, examples, example))),
    example && h("aside.detail", culprit(app, example, outliers.find(({ position }) => position === example.position))),
  );
}

function largestOfEachStep(flags) {
  const size = (norm) => norm ?? Number.MAX_VALUE;
  const largest = new Map();
  for (const [step, , , norm] of flags) if (!largest.has(step) || size(norm) > size(largest.get(step))) largest.set(step, norm);
  return Array.from(largest, ([step, norm]) => ({ step, norm })).sort((a, b) => size(b.norm) - size(a.norm));
}

function ranking(app, examples, chosen) {
  const logs = examples.filter(({ norm }) => norm > 0).map(({ norm }) => Math.log10(norm));
  const high = Math.max(...logs);
  const low = Math.max(Math.min(...logs) - 0.3, high - 6);
  const line = (example, rank) => {
    const { position, sample, norm, flagged } = example;
    const properties = { ariaSelected: String(example === chosen), onclick: () => app.go({ position }) };
    const length = norm === null ? 1 : (Math.log10(norm) - low) / (high - low);
    const name = sample === null ? "unknown" : link(sample);
    return h("tr", properties, h("td", rank + 1), h("td.sample", { title: sample ?? "" }, name), h("td", position), h("td", number(norm)), h("td.wide", bar(length, flagged ? "flagged" : "plain")));
  };
  const headings = [h("th", "Rank"), h("th.sample", "Sample"), h("th", "Position"), h("th", "Norm"), h("th.wide", "On a log scale, flagged in red")];
  return h("table", h("thead", h("tr", headings)), h("tbody", examples.map(line)));
}

function culprit(app, example, outlier) {
  const { sample, norm, flagged } = example;
  const title = who(example).replace(/^./, (letter) => letter.toUpperCase());
  const against = outlier?.threshold && norm ? `, ${number(norm / outlier.threshold)} times the threshold` : "";
  const missing = flagged ? "Layers are kept only for the most extreme outliers." : "It was not flagged, so its layers were not kept.";
  return card(
    title,
    `Its norm was ${number(norm)}${against}.`,
    outlier?.preview && [preview(outlier.preview, "large"), note(outlier.preview.caption)],
    h("h3", "Layers responsible"),
    outlier?.layers.length ? shares(outlier.layers) : note(missing),
    outlier?.first_layer && note(`The backward pass first turned extreme at ${outlier.first_layer}.`),
    sample !== null && link("Open this sample", () => app.go({ view: "samples", sample })),
  );
}
