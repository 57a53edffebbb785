// Reviewing samples: a summary by cause, each cause's gallery, the whole table, and what has been marked.

import { resumeKeys } from "./marking.js";
import { areSaved, download, load, mark, marksOf } from "./marks.js";
import { Thumbnail, isWide } from "./previews.js";
import { Labels, Mark, Sample, labelName } from "./sample.js";
import { ask, url, useAnswer } from "./server.js";
import { adjust, go, state } from "./state.js";
import { CAUSES, Card, Id, Link, Note, Waiting, abbreviator, counted, html, item, moveAmongItems, number, useKeys, usePinned, whole } from "./ui.js";
import { useLayoutEffect, useMemo, useRef, useState } from "./vendor/preact-hooks.js";

/** A list grows by a page once the chosen sample is this near its end. */
const [PAGE, MARGIN] = [100, 20];
/** How many of each cause the summary shows, of pictures and of wider previews. */
const [PICTURES, OTHERS] = [8, 3];
const COLUMNS = {
  sample: ["Sample", "Its index in the dataset, or its sample_id"],
  base_index: ["Base index", "Its index in the dataset under the Subset"],
  score: ["Score", "How suspect it is. A typical sample has about 1 or less"],
  cause: ["Cause", "What looks wrong with it"],
  group: ["Source", "Its group, within which its cause was judged"],
  label: ["Label", "Its label, and the one that the model suggests"],
  target: ["Target", "The value that the loss held its prediction against"],
  prediction: ["Prediction", "The model's output at its last visit"],
  relative_loss: ["Relative loss", "Its loss, as a multiple of the mean at the time"],
  input_oddness: ["Oddness", "How many deviations its input is from the usual"],
  rarity: ["Rarity", "How unlike the rest it is. An ordinary sample has about 1"],
  mean_norm: ["Mean norm", "Its mean gradient norm"],
  flags: ["Flags", "How often it was an outlier in its step"],
};

export function Samples({ subject, run }) {
  const answer = ask("causes", { run: run.run });
  const summary = answer.value;
  const first = summary && (summary.causes.find(({ rows }) => rows.length)?.rows ?? summary.top)[0]?.sample;
  const isSummary = !state.search && state.cause === null;
  usePinned(isSummary && state.sample === null && first !== undefined && { sample: first });
  const list = useRef();
  useKeys((event) => list.current && moveAmongItems(event, list.current));
  const [said, say] = useState(null);
  const marks = marksOf(run);
  // Marks that were put in the run's folder are there for whoever opens it without any.
  useLayoutEffect(() => void (run.files.includes("marks.csv") && !marks.size && load(run).then(say)), []);
  if (!summary) return html`<${Waiting} answer=${answer} />`;
  if (first === undefined) return html`<${Card} kind="empty" title="No sample table yet" about="If this run's samples are unknown, pass sample_id= to name them. The Step view still has each outlier's position." />`;

  // Tiles and lines put their rows in `listed` as they are drawn.
  const review = { run, marks, names: summary.class_names, classes: summary.classes, listed: new Map() };
  const found = summary.causes.filter(({ count }) => count > 0);
  const lists = [[null, "Summary"], ...found.map(({ cause, count }) => [cause, CAUSES[cause], count]), ["all", "All", summary.samples], ["marked", "Marked", review.marks.size]];
  const tab = ([cause, title, count = null]) => html`
    <button key=${cause} class="tag" aria-pressed=${cause === state.cause && !state.search} onClick=${() => go({ cause, group: [null, "marked"].includes(cause) ? null : state.group, search: "", rows: null, sample: cause === "marked" ? state.sample : null })}>
      ${title} ${count !== null && html`<b>${whole(count)}</b>`}
    </button>`;
  const content = isSummary ? Summary : state.cause === "marked" && !state.search ? Marked : Listing;
  const toResults = ({ key }) => key === "Enter" && list.current.querySelector("[aria-current=true]")?.focus();
  const loadFile = async ({ target }) => {
    say(await load(run, target.files[0]));
    target.value = "";
    target.blur();
  };
  return html`
    <div class="panes two">
      <section class="card pane">
        <div class="toolbar">
          <input type="search" placeholder="Search ids and text" aria-label="Search samples" value=${state.search} onInput=${({ target }) => adjust({ search: target.value, rows: null })} onKeyDown=${toResults} />
          <span class="downloads">
            <a href=${url("samples.csv", { run: run.run })} download="samples.csv">Download CSV</a>
            <label class="action">Load marks<input type="file" accept=".csv,.tsv,.txt" onChange=${loadFile} /></label>
            <button class="action" disabled=${!review.marks.size} onClick=${() => download(run)}>Download marks</button>
          </span>
        </div>
        <div class="counts">${lists.map(tab)}</div>
        ${!areSaved(run) && html`<p class="caution" role="alert">This browser does not let the tab store marks. Download them before you leave the page.</p>`}
        ${said && html`<p class="caution" role="status">${said} <button class="link" onClick=${() => say(null)}>Close</button></p>`}
        <div key=${state.search ? "search" : state.cause} class="scroll samples" ref=${list}>
          <${content} subject=${subject} summary=${summary} review=${review} />
        </div>
      </section>
      ${state.sample !== null && html`<${Sample} subject=${subject} review=${review} summary=${summary} />`}
    </div>`;
}

function Summary({ subject, summary: { causes, top, samples, caveat, compared }, review }) {
  const overview = ask("overview", subject).value;
  const broken = overview?.verdict.step ?? overview?.broken_elsewhere[0]?.[1] ?? null;
  const cautions = [
    caveat,
    broken !== null && `The gradient has not been finite since step ${whole(broken)}. A sample may rank high only because it was in that step.`,
  ];
  const found = causes.filter(({ count }) => count > 0).map((each) => ({ ...each, rows: each.rows.slice(0, each.rows.some((row) => isWide(row.preview)) ? OTHERS : PICTURES) }));
  const about = causes.length ? `None of the ${counted(samples, "sample")} stands out. These have the highest scores.` : "An earlier release wrote this run, without a cut-off between suspects and ordinary samples.";
  const sections = found.length ? found : [{ cause: "all", meaning: about, rows: top }];
  const listed = sections.some(({ rows, cause }) => rows.some((row) => row.sample === state.sample || (cause === "duplicate" && row.twin?.sample === state.sample)));
  const section = ({ cause, meaning, count, rows }, at) => html`
    <section key=${cause} class="cause">
      <h2>${CAUSES[cause] ?? "Highest scores"} <span class="note">${count && whole(count)}</span></h2>
      ${!(count <= rows.length) && html`<${Link} to=${{ cause, rows: null }}>Show all<//>`}
      <${Note}>${meaning}<//>
      <${Gallery} rows=${rows} review=${review} paired=${cause === "duplicate"} leads=${!at && !listed} />
    </section>`;
  return html`
    ${cautions.filter(Boolean).map((text) => html`<p class="caution">${text}</p>`)}
    ${sections.map(section)}
    ${compared === 0 && html`<${Note}>${review.run.ended ? "No duplicates were looked for, as the inputs of this run could not be compared." : "Duplicates and similar samples are looked for when the fit ends."}<//>`}`;
}

/** The properties of a sample's tile or row, which comes into view when it is chosen. */
function useChoice(row, review, first) {
  const { sample } = row;
  review.listed.set(sample, row);
  const [ref, chosen] = [useRef(), sample === state.sample];
  useLayoutEffect(() => void (chosen && ref.current.scrollIntoView({ block: "nearest" })), [chosen]);
  return { ref, "data-sample": sample, ...item(chosen, first, (move) => (resumeKeys(), move({ sample }))) };
}

/** Each row with all that are copies of it, or of those. */
function copiesAmong(rows) {
  const groups = new Map();
  for (const row of rows) {
    const pair = [row, row.twin].filter(Boolean);
    const members = pair.flatMap((each) => groups.get(each.sample) ?? [each]);
    const group = [...new Map(members.map((each) => [each.sample, each])).values()];
    for (const { sample } of group) groups.set(sample, group);
  }
  return [...new Set(groups.values())];
}

/** Where `paired`, copies stand in one frame. Where it `leads`, Tab stops at its first tile. */
export function Gallery({ rows, review, paired, leads }) {
  const groups = paired ? copiesAmong(rows) : rows.map((row) => [row]);
  const wide = rows.some((row) => isWide(row.preview));
  const short = abbreviator(groups.flat().map((row) => row.sample), wide ? 30 : 12);
  const tile = (row) => html`<${Tile} key=${row.sample} row=${row} name=${short(row.sample)} review=${review} first=${leads && row === groups[0][0]} />`;
  const group = (members) => (paired ? html`<div key=${members[0].sample} class="twins">${members.map(tile)}</div>` : tile(members[0]));
  return html`<div class="gallery ${wide ? "broad" : ""}">${groups.map(group)}</div>`;
}

/** Each key draws the whole gallery again, which skips the contents that are the same as before. */
function Tile({ row, name, review, first }) {
  const { action = "", label } = review.marks.get(row.sample) ?? {};
  const draw = () => html`
    <${Thumbnail} shown=${row.preview} />
    <${Labels} row=${row} names=${review.names} />
    ${row.figure !== undefined && html`<span class="figure">${number(row.figure)}</span>`}
    <${Id} name=${name} />
    <${Mark} sample=${row.sample} review=${review} />`;
  const contents = useMemo(draw, [row, name, action, label, review.names]);
  return html`<div class="tile ${action}" role="button" title=${row.sample} ...${useChoice(row, review, first)}>${contents}</div>`;
}

/** How many of `rows` to show: whole pages, which reach past the chosen one. */
function useExtent(rows) {
  const reach = rows.findIndex((row) => row.sample === state.sample) + MARGIN;
  const count = Math.max(state.rows ?? PAGE, PAGE * Math.ceil(Math.min(reach, rows.length) / PAGE));
  usePinned(count > (state.rows ?? PAGE) && { rows: count });
  return count;
}

const More = ({ count, total }) => total > count && html`<button class="action more" onClick=${() => adjust({ rows: count + PAGE })}>Show more</button>`;

function aboutSearch({ found, total, texts }) {
  const matches = `${whole(found)} of ${counted(total, "sample")} ${found === 1 ? "matches" : "match"}.`;
  if (texts === 0) return `${matches} Ids, classes and causes were searched.`;
  return texts < total ? `${matches} Text was searched only in the ${whole(texts)} that have a preview.` : matches;
}

function Listing({ summary, review }) {
  const cause = summary.causes.find(({ cause }) => cause === state.cause && !state.search);
  // A page more than is shown lets the keys go on without waiting. A review resumes at the first sample without a mark.
  const fetched = PAGE + Math.max(state.rows ?? PAGE, PAGE * Math.floor(review.marks.size / PAGE));
  const answer = useAnswer("samples", { run: review.run.run, cause: cause?.cause ?? null, group: state.group }, { rows: fetched, search: state.search, sort: cause ? null : state.sort });
  const { rows: all = [], found, total, search } = answer.value ?? {};
  usePinned(state.sample === null && all.length > 0 && { sample: (all.find(({ sample }) => !review.marks.has(sample)) ?? all[0]).sample });
  const count = useExtent(all);
  const rows = all.slice(0, count);
  // The first hit of a new search is the one that was looked for. After a reload, the URL says which was chosen.
  const searched = useRef(document.activeElement.matches("input") ? "" : state.search);
  useLayoutEffect(() => {
    if (search !== state.search || search === searched.current) return;
    searched.current = search;
    if (search && rows.length) adjust({ sample: rows[0].sample });
  }, [search]);
  if (!answer.value) return html`<${Waiting} answer=${answer} />`;

  const leads = !rows.some((row) => row.sample === state.sample);
  const partial = total < summary.samples ? ` The table has the top ${whole(total)} of ${whole(summary.samples)} samples.` : "";
  const about = cause ? cause.meaning : search ? aboutSearch(answer.value) : "";
  const source = state.group !== null && html`
    <p><button class="tag" aria-pressed="true" aria-label="Show all sources" onClick=${() => go({ group: null, rows: null })}>Only ${all[0]?.group ?? state.group} <b>${whole(found)}</b> ×</button></p>`;
  return html`
    ${source}
    ${(about || partial) && html`<${Note}>${about}${partial}<//>`}
    ${cause ? html`<${Gallery} rows=${rows} review=${review} paired=${cause.cause === "duplicate"} leads=${leads} />` : rows.length > 0 && html`<${Table} rows=${rows} review=${review} leads=${leads} />`}
    <${More} count=${count} total=${found} />`;
}

function Table({ rows, review, leads }) {
  const keys = Object.keys(COLUMNS).filter((key) => rows.some((row) => (row[key] ?? null) !== null));
  const sort = state.sort ?? "-score";
  const heading = (key) => {
    const order = { [key]: "ascending", [`-${key}`]: "descending" }[sort] ?? "none";
    const rising = order === "none" ? ["sample", "base_index", "group", "label"].includes(key) : order === "descending";
    return html`<th key=${key} class=${key} aria-sort=${order}><button title=${COLUMNS[key][1]} onClick=${() => adjust({ sort: rising ? key : `-${key}` })}>${COLUMNS[key][0]}</button></th>`;
  };
  const short = abbreviator(rows.map((row) => row.sample), 26);
  const cell = (row) => (key) => {
    const value = row[key] ?? null;
    const special = { sample: () => short(value), cause: () => value, group: () => value, label: () => html`<${Labels} row=${row} names=${review.names} />`, flags: () => whole(value), base_index: () => value };
    return html`<td class=${key} title=${key === "sample" ? value : undefined}>${value === null ? key === "score" && "not finite" : (special[key]?.() ?? number(value))}</td>`;
  };
  const line = (row) => html`
    <${Line} key=${row.sample} row=${row} review=${review} first=${leads && row === rows[0]}>
      <td class="shown">${row.preview && html`<${Thumbnail} shown=${row.preview} />`}<${Mark} sample=${row.sample} review=${review} /></td>${keys.map(cell(row))}
    <//>`;
  return html`<table><thead><tr><th class="shown">Preview</th>${keys.map(heading)}</tr></thead><tbody>${rows.map(line)}</tbody></table>`;
}

const Line = ({ row, review, first, children }) => html`<tr ...${useChoice(row, review, first)}>${children}</tr>`;

function Marked({ review }) {
  const { run, marks, names } = review;
  const all = [...marks].map(([sample, { cell, base }]) => ({ sample, cell, base_index: base }));
  const count = useExtent(all);
  const ids = all.slice(0, count).map(({ sample }) => sample);
  const tiles = new Map(useAnswer("tiles", { run: run.run }, { ids: JSON.stringify(ids) }).value?.map((row) => [row.sample, row]));
  if (!marks.size) return html`<${Note}>Nothing is marked yet. Choose a sample, then press Keep, Drop or Relabel, or the keys K, D or R.<//>`;
  const short = abbreviator(ids, 48);
  const clear = () => confirm(`Take away all ${counted(marks.size, "mark")}?`) && mark(run, all.map((row) => ({ ...row, action: null })));
  const line = (row, at) => {
    const [{ action, label }, preview] = [marks.get(row.sample), tiles.get(row.sample)?.preview];
    return html`
      <${Line} key=${row.sample} row=${row} review=${review} first=${!at && !marks.has(state.sample)}>
        <td class="shown">${preview && html`<${Thumbnail} shown=${preview} />`}</td><td class="sample" title=${row.sample}>${short(row.sample)}</td>
        <td class="cause">${action}</td><td class="label wide">${label !== null && labelName(label, names)}</td>
      <//>`;
  };
  return html`
    <${Note}>Marks are stored in this browser, for this address. Download them to apply them, or to load them elsewhere. <button class="link" onClick=${clear}>Clear all</button><//>
    <table>
      <thead><tr><th class="shown">Preview</th><th class="sample">Sample</th><th class="cause">Action</th><th class="label">New label</th></tr></thead>
      <tbody>${all.slice(0, count).map(line)}</tbody>
    </table>
    <${More} count=${count} total=${all.length} />`;
}
