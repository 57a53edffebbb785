// Is the gradient noisy, where, and which samples stand out?

import { chart, legend } from "./charts.js";
import { card, colour, h, link, note, number, preview, shares, who, whole } from "./dom.js";

/** How far the noise scale must be from the batch size for either to dominate. */
const CLEARLY = 1.5;

export async function overview(app) {
  const runs = await Promise.all(app.compared().map(async (run) => ({ ...run, data: await app.overview(run.name) })));
  const [{ data }] = runs;
  return [
    h(".answers", noiseAnswer(data), layersAnswer(app, data), samplesAnswer(app, data)),
    h(".pair", normsCard(app, runs), noiseCard(runs)),
    coverageCard(data),
  ];
}

function noiseAnswer({ noise, usual_batch_size: batch }) {
  const [scale, lower, upper] = noise.map((values) => values.at(-1));
  const question = "How noisy is the gradient?";
  if (lower === null) return card(question, null, h("p.headline", "Not known yet"), note("It takes two steps with a variance."));
  const otherwise = scale === null || upper > 4 * lower ? "Too early to tell" : "As much noise as signal";
  const verdict = lower > CLEARLY * batch ? "Mostly noise" : upper !== null && upper < batch / CLEARLY ? "Mostly signal" : otherwise;
  const estimate = scale === null ? `at least ${number(lower)}` : `${number(scale)} (${number(lower)} to ${number(upper)})`;
  const advice = { "Mostly noise": " A larger batch would average much of it away.", "Mostly signal": " A larger batch would add little." }[verdict];
  return card(question, null, h("p.headline", verdict), note(`The noise scale is ${estimate} examples, and the batch has ${whole(batch)}.${advice ?? ""}`));
}

function layersAnswer(app, { noisiest }) {
  const content = noisiest.length ? [shares(noisiest), note("Shares of the variance.")] : note("No variance was measured.");
  return card("Where is the noise?", null, content, link("All layers", () => app.go({ view: "layers", metric: "variance" })));
}

function samplesAnswer(app, { suspects }) {
  const pictures = suspects.some((suspect) => suspect.preview?.png);
  const tile = ({ sample, preview: shown }) =>
    h("button.tile", { title: sample, onclick: () => app.go({ view: "samples", sample }) }, pictures && (preview(shown) ?? h("span.picture.small")), h("span.name", sample));
  const content = suspects.length ? [h(".tiles", suspects.map(tile)), link("All suspects", () => app.go({ view: "samples" }))] : note("Samples are unknown in this run. Pass sample_id= to name them.");
  return card("Which samples need a look?", null, content);
}

function normsCard(app, [{ data, shade, name }, ...others]) {
  const names = ["5%", "25%", "median", "75%", "95%", "largest"];
  const widths = [0, 0, 2, 0, 0, 0.75];
  const lines = data.quantiles.map((values, index) => ({ label: names[index], steps: data.steps, values, stroke: shade, width: widths[index] }));
  lines.push(...others.map((run) => ({ label: `median of ${run.name}`, steps: run.data.steps, values: run.data.quantiles[2], stroke: run.shade, width: 2 })));
  const bands = [{ between: [4, 0], fill: `${shade}26` }, { between: [3, 1], fill: `${shade}40` }];
  const points = data.flags.map(([step, sample, position, value]) => ({
    step,
    value,
    lines: () => [who({ sample, position }), `step ${whole(step)}`, `norm: ${number(value)}`],
    choose: () => app.go({ view: "step", step, position }),
  }));
  const entries = [["line", shade, others.length ? `median of ${name}` : "median"], ["band", shade, "25–75% and 5–95%"], ["thin", shade, "largest"], ["dot", colour("flag"), `flagged (${whole(points.length)})`]];
  entries.push(...others.map((run) => ["line", run.shade, run.name]));
  // The smallest norms of a fitted model would squeeze the rest into the top of the chart.
  const medians = [data, ...others.map((run) => run.data)].flatMap(({ quantiles }) => quantiles[2].filter((median) => median > 0));
  const floor = medians.length ? Math.min(...medians) / 10 : 0;
  const explanation = "How large each example's gradient is. Click a flagged point to open its step; drag to zoom.";
  return card("Gradient norms", explanation, chart({ label: "norm", lines, bands, points, floor }), legend(entries));
}

function noiseCard(runs) {
  const [{ data, shade }] = runs;
  const { steps, noise: [scale, lower, upper] } = data;
  const lines = [
    { steps, values: upper.map((value, index) => value && Math.min(value, 20 * scale[index])), stroke: shade },
    { steps, values: lower.map((value, index) => (scale[index] === null ? null : value)), stroke: shade },
    { label: "batch size", steps, values: data.batch_size, stroke: colour("muted"), width: 1.5 },
  ];
  for (const { name, shade: stroke, data: own } of runs) {
    const suffix = runs.length > 1 ? ` (${name})` : "";
    const bounds = own.noise[1].map((value, index) => (own.noise[0][index] === null ? value : null));
    lines.push({ label: `noise scale${suffix}`, steps: own.steps, values: own.noise[0], stroke, width: 2 });
    lines.push({ label: `at least${suffix}`, steps: own.steps, values: bounds, stroke, width: 2, dash: [4, 4] });
  }
  const entries = runs.map((run) => ["line", run.shade, runs.length > 1 ? `${run.name}, batch ${whole(run.data.usual_batch_size)}` : "noise scale"]);
  entries.push(["band", shade, "95% interval"], ["dashed", shade, "lower bound"], ["line", colour("muted"), "batch size"]);
  const explanation = "The batch size at which noise and signal are equal. Above the batch in use, noise dominates.";
  return card("Noise scale", explanation, chart({ label: "examples", lines, bands: [{ between: [0, 1], fill: `${shade}33` }] }), legend(entries));
}

function coverageCard({ coverage, status }) {
  const byReason = (pairs) => Object.entries(Object.groupBy(pairs, ([, reason]) => reason)).map(([reason, group]) => [reason, group.map(([name]) => name)]);
  const caveat = (kind, reason, names = []) =>
    h("li", h("strong", `${kind}: `), `${reason}.`, names.length > 0 && h("details", h("summary", `${names[0]}${names.length > 1 ? ` and ${names.length - 1} more` : ""}`), names.join(", ")));
  const uncovered = Object.entries(status?.uncovered ?? {}).map(([name, [reason]]) => [name, reason]);
  const caveats = [
    ...byReason(uncovered).map(([reason, names]) => caveat("Not measured", reason, names)),
    ...(status?.coupled ?? []).map((reason) => caveat("Coupled, so the variance is approximate", reason)),
    ...byReason(Object.entries(status?.slow ?? {})).map(([reason, names]) => caveat("Exact but slow", `no rule for ${reason}`, names)),
    ...(status?.no_variance ? [caveat("No variance", status.no_variance)] : []),
  ];
  const explanation = caveats.length || !status ? "The share of the trained parameters that these numbers include." : "Every trained parameter is measured, and the examples do not interact.";
  return card(`Coverage: ${Math.floor(coverage * 1000) / 10}%`, explanation, caveats.length > 0 && h("ul.caveats", caveats));
}
