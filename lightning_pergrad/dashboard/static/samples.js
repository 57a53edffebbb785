// The table of suspects, and one sample's history and layers.

import { chart, legend, sweep } from "./charts.js";
import { card, colour, h, link, note, number, preview, shares, whole } from "./dom.js";

const COLUMNS = {
  sample: ["Sample", "Its index in the dataset, or its sample_id"],
  base_index: ["Base index", "Its index in the dataset under the Subset"],
  score: ["Score", "Relative loss, raised where the input is odd. A typical sample has about 1 or less"],
  cause: ["Likely fault", "What looks at fault, if the sample is wrong"],
  relative_loss: ["Relative loss", "Its loss, as a multiple of the mean at the time"],
  input_oddness: ["Oddness", "How many deviations its input is from the usual"],
  mean_norm: ["Mean norm", "Its mean gradient norm"],
  flags: ["Flags", "How often it was an outlier in its step"],
};
const ROUNDED = new Set(["score", "relative_loss", "input_oddness", "mean_norm"]);
const PAGE = 100;

export async function samples(app) {
  const { rows } = await app.get("samples");
  const { state } = app;
  if (!rows.length) return card("Samples", null, note("This run's samples are unknown, so it has no table. Pass sample_id= to name them. The Step view still has each outlier's position."));

  const keys = Object.keys(COLUMNS).filter((key) => key in rows[0]);
  const [table, count, detail] = [h("table"), h("span.note"), h("aside.detail")];
  let limit = PAGE;

  async function choose(sample) {
    state.sample = sample;
    redraw();
    const shown = await dossier(app, sample);
    if (state.sample === sample) detail.replaceChildren(shown);
    sweep();
  }

  function heading(key) {
    const onclick = () => {
      state.sort = { key, descending: state.sort.key === key ? !state.sort.descending : key !== "sample" };
      redraw();
    };
    const ariaSort = state.sort.key !== key ? "none" : state.sort.descending ? "descending" : "ascending";
    return h(`th.${key}`, { ariaSort }, h("button", { title: COLUMNS[key][1], onclick }, COLUMNS[key][0]));
  }

  function line(row) {
    const cell = (key) => (key === "sample" ? link(row.sample) : ROUNDED.has(key) ? number(row[key]) : String(row[key]));
    const properties = { ariaSelected: String(row.sample === state.sample), onclick: () => choose(row.sample) };
    return h("tr", properties, h("td.preview", preview(row.preview)), keys.map((key) => h(`td.${key}`, { title: key === "sample" ? row.sample : "" }, cell(key))));
  }

  function redraw() {
    const { key, descending } = state.sort;
    const words = (row) => [row.sample, row.base_index, row.cause, row.preview?.text].join(" ").toLowerCase();
    const order = (a, b) => (typeof a === "string" ? a.localeCompare(b, "en", { numeric: true }) : (a ?? Number.MAX_VALUE) - (b ?? Number.MAX_VALUE));
    const found = rows.filter((row) => words(row).includes(state.search.toLowerCase())).sort((a, b) => (descending ? -1 : 1) * order(a[key], b[key]));
    const more = found.length > limit && h("tfoot", h("tr", h("td", { colSpan: keys.length + 1 }, link("Show more", () => ((limit += PAGE), redraw())))));
    table.replaceChildren(h("thead", h("tr", h("th.preview", "Preview"), keys.map(heading))), h("tbody", found.slice(0, limit).map(line)), more || "");
    count.textContent = state.search ? `${whole(found.length)} of the top ${whole(rows.length)}` : `The top ${whole(rows.length)}`;
  }

  await choose(state.sample ?? rows[0].sample);
  const oninput = ({ target }) => ((state.search = target.value), redraw());
  const search = h("input", { type: "search", placeholder: "Search samples", ariaLabel: "Search samples", value: state.search, oninput });
  const download = h("a.key", { href: app.url("samples.csv"), download: "samples.csv" }, "Download CSV");
  const explanation = "The samples that the model keeps getting wrong, or whose input is odd, over the whole run.";
  return h(".split", card("Samples", explanation, h(".toolbar", search, count, download), h(".scroll", table)), detail);
}

async function dossier(app, sample) {
  const { history, layers, flags, preview: shown } = await app.get("sample", { id: sample });
  const visits = [...new Map([...history, ...flags.map(([step, , norm]) => [step, norm])])].sort(([a], [b]) => a - b);
  const { shade } = app.compared()[0];
  const { steps, quantiles } = await app.overview();
  const lines = [
    { label: "norm", steps: visits.map(([step]) => step), values: visits.map(([, norm]) => norm), stroke: shade, width: 1.5, dots: true },
    { label: "median of all", steps, values: quantiles[2], stroke: colour("muted"), width: 1 },
  ];
  const points = flags.map(([step, optimizer, value]) => ({
    step,
    value,
    lines: () => [`flagged at step ${whole(step)}`, `norm: ${number(value)}`],
    choose: () => app.go({ view: "step", step, optimizer, position: null }),
  }));
  const entries = [["line", shade, "this sample"], ["thin", colour("muted"), "median of all"], ["dot", colour("flag"), "flagged"]];
  return card(
    `Sample ${sample}`,
    shown?.caption,
    preview(shown, "large"),
    h("h3", "History"),
    visits.length ? [chart({ label: "norm", lines, points, height: 200 }), legend(entries)] : note("Histories are kept for the top 100 suspects and the most extreme outliers."),
    h("h3", "Layers, by share of its squared norm"),
    layers.length ? shares(layers) : note("Layers and previews are taken when a top suspect is next seen."),
  );
}
