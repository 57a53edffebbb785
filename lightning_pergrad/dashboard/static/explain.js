// Explained predictions: each query beside the training samples that taught it and those that hurt it.

import { Marking, known, useMarkingKeys } from "./marking.js";
import { areSaved, download, marksOf } from "./marks.js";
import { Preview, Thumbnail } from "./previews.js";
import { Labels, labelName } from "./sample.js";
import { Gallery } from "./samples.js";
import { ask, useAnswer } from "./server.js";
import { go, state } from "./state.js";
import { CAUSES, Card, Choices, Id, Link, Note, Waiting, abbreviator, counted, html, item, moveAmongItems, number, useKeys, usePinned, whole } from "./ui.js";
import { useRef } from "./vendor/preact-hooks.js";

const SCORES = { similarity: "Similarity", influence: "Influence" };
const MEANINGS = {
  similarity: "The cosine between a sample's gradient and the query's. It also finds samples that have been learnt.",
  influence: "An estimate of how much a sample lowers the query's loss. A sample that has been learnt has almost none.",
};

const isWrong = ({ label, predicted }) => known(label) && known(predicted) && label !== predicted;

export function Explain({ run }) {
  const answer = ask("queries", { run: run.run });
  const wanted = state.query < answer.value?.queries.length ? state.query : 0;
  const found = useAnswer("explanation", { run: run.run }, { query: wanted, by: state.by });
  const list = useRef();
  useKeys((event) => list.current && moveAmongItems(event, list.current));
  const query = answer.value?.queries[found.value?.query];
  // Of a wrong prediction, the user wants to know first what has hurt it.
  const ends = query ? (isWrong(query) ? ["bottom", "top"] : ["top", "bottom"]) : [];
  const rows = ends.flatMap((end) => found.value[end]);
  const chosen = rows.find((row) => row.sample === state.sample);
  const isCurrent = found.value?.query === wanted && found.value.by === state.by;
  usePinned(isCurrent && !chosen && rows.length > 0 && { sample: rows[0].sample });
  if (!answer.value || !query) return html`<${Waiting} answer=${answer.value ? found : answer} />`;

  const { class_names: names, classes, uncovered } = answer.value;
  const review = { run, marks: marksOf(run), names, classes, listed: new Map() };
  const { by, foreign } = found.value;
  const section = (end) => html`
    <section key=${end} class="cause ${end}">
      <h2>${end === "top" ? "Taught it" : "Hurt it"}</h2>
      <${Note}>${found.value[end].length ? `By this estimate, training on these ${end === "top" ? "lowers" : "raises"} the query's loss.` : "No sample does."}<//>
      <${Gallery} rows=${found.value[end].map((row) => ({ ...row, figure: row[by] }))} review=${review} />
    </section>`;
  const lacking = Object.entries(uncovered);
  return html`
    <div class="panes three explained">
      <${Queries} ...${answer.value} chosen=${wanted} />
      <section class="card pane">
        <div class="toolbar">
          <span title=${MEANINGS[by]}><${Choices} options=${SCORES} chosen=${by} choose=${(by) => go({ by })} /></span>
          <span class="downloads"><button class="action" disabled=${!review.marks.size} onClick=${() => download(run)}>Download marks</button></span>
        </div>
        ${!areSaved(run) && html`<p class="caution" role="alert">This browser does not let the tab store marks. Download them before you leave the page.</p>`}
        ${foreign && html`<p class="caution" role="alert">This run's table has other samples under these ids, so they cannot be marked here. Explain it with the loader that it was trained on.</p>`}
        ${lacking.length > 0 && html`<p class="caution">The scores leave out ${counted(lacking.length, "parameter")}, such as ${lacking[0][0]}: ${lacking[0][1]}.</p>`}
        <div key=${found.value.query} class="scroll samples" ref=${list}>
          <${Query} query=${query} names=${names} />
          ${ends.map(section)}
          <${Note}>${MEANINGS[by]}<//>
        </div>
      </section>
      ${chosen && html`<${Teacher} row=${chosen} review=${review} marks=${!foreign} />`}
    </div>`;
}

function Queries({ queries, count, samples, step, class_names: names, chosen }) {
  const short = abbreviator(queries.map(({ sample }) => sample), 16);
  const tile = (query, at) => html`
    <div key=${at} class="tile" role="button" title=${query.sample} ...${item(at === chosen, false, (move) => move({ query: at, sample: null }))}>
      <${Thumbnail} shown=${query.preview} />
      <${Labels} row=${{ label: query.label, suggested_label: query.predicted }} names=${names} />
      <${Id} name=${short(query.sample)} />
    </div>`;
  const part = count > queries.length ? `The first ${whole(queries.length)} of ${whole(count)}, explained` : "Explained";
  return html`
    <section class="card pane queries">
      <h2>Queries</h2>
      <${Note}>${part} by ${counted(samples, "training sample")}${step !== null && `, at step ${whole(step)}`}.<//>
      <div class="scroll" onKeyDown=${moveAmongItems}><div class="gallery ${queries[0].preview?.png ? "" : "broad"}">${queries.map(tile)}</div></div>
    </section>`;
}

function Query({ query, names }) {
  const { sample, label, predicted, loss, preview } = query;
  const verdict = known(predicted) && html`; the model predicts <strong class=${isWrong(query) ? "suggested" : ""}>${labelName(predicted, names)}</strong>`;
  return html`
    <div class="query">
      <${Preview} shown=${preview} />
      <div>
        <h2>Query: sample ${sample}</h2>
        <p>${known(label) && html`Its target is <strong>${labelName(label, names)}</strong>${verdict}. `}${known(loss) && `Its loss is ${number(loss)}.`}</p>
      </div>
    </div>`;
}

function Teacher({ row, review, marks }) {
  useMarkingKeys(marks && review, row);
  const facts = [`similarity ${number(row.similarity)}`, `influence ${number(row.influence)}`];
  const isAudited = marks && review.run.files.includes("samples.csv");
  return html`
    <${Card} title="Training sample ${row.sample}" kind="detail" about=${facts.join(" · ")}>
      ${marks && html`<${Marking} row=${row} sample=${row.sample} review=${review} relabels=${known(row.label)} />`}
      ${known(row.label) && html`<p>Labelled <strong>${labelName(row.label, review.names)}</strong>.</p>`}
      ${row.preview ? html`<${Preview} shown=${row.preview} />` : html`<${Note}>No preview was kept of it.<//>`}
      ${isAudited && html`<p>${CAUSES[row.cause] && `In training it was found: ${CAUSES[row.cause]}. `}<${Link} to=${{ view: "samples", cause: null, search: "" }}>See it among the samples<//></p>`}
    <//>`;
}
