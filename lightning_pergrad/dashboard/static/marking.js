// The buttons and keys that mark the chosen sample.

import { mark } from "./marks.js";
import { state } from "./state.js";
import { chooseItem, html, useKeys, whole } from "./ui.js";
import { useRef, useState } from "./vendor/preact-hooks.js";

const KEYS = { k: "keep", d: "drop", r: "relabel", u: null };

/** The sample that a key has marked with none after it to move on to. Another key would overwrite that mark. */
let last = null;

/** The user has chosen a sample, so the keys mean that one. */
export const resumeKeys = () => (last = null);

export const known = (value) => (value ?? null) !== null;

/** The class that the model prefers to the label, or null. */
export const rival = (row) => (known(row?.suggested_label) && row.suggested_label !== row.label ? row.suggested_label : null);

/** Choose the listed sample after the chosen one. A duplicate may be listed twice. */
function moveOn() {
  const items = [...document.querySelectorAll(".samples [data-item]")];
  const chosen = items.filter((element) => element.dataset.sample === state.sample);
  const from = chosen.find((element) => element === document.activeElement) ?? chosen[0];
  const next = from && items.slice(items.indexOf(from)).find((element) => !chosen.includes(element));
  if (next) chooseItem(next);
  else last = state.sample;
}

/** Under a `review`, a key marks the chosen sample and moves on. It does not wait for the card, whose row is `shown`. */
export function useMarkingKeys(review, shown) {
  useKeys((event) => {
    if (!review) return;
    const { run, marks, listed } = review;
    const action = KEYS[event.key.toLowerCase()];
    const chosen = shown?.sample === state.sample ? shown : listed.get(state.sample);
    if (action === undefined || !chosen || event.repeat || (action && last === state.sample)) return;
    event.preventDefault();
    resumeKeys();
    const label = action === "relabel" ? (marks.get(chosen.sample)?.label ?? rival(chosen)) : null;
    if (action === "relabel" && label === null) return document.querySelector(".marking :is(select, input)")?.focus();
    mark(run, [{ ...chosen, action, label }]);
    if (action) moveOn();
  });
}

/** The buttons mark the sample that is shown. */
export function Marking({ row, sample, review: { run, marks, names, classes }, relabels }) {
  const { action, label } = marks.get(sample) ?? {};
  const picker = useRef();
  const [refused, refuse] = useState(null);
  const shown = `${sample} ${action} ${label}`;
  const set = (chosen, action, label = null) => (refuse(null), mark(run, [{ ...chosen, action, label }]));

  /** To the class in the picker, or else to the model's. Returns whether there was one. */
  const relabel = () => {
    const { value = "", validity } = picker.current ?? {};
    const wanted = value === "" ? rival(row) : Number(value);
    const isInvalid = validity?.valid === false;
    if (isInvalid) refuse(shown);
    if (isInvalid || wanted === null) picker.current?.focus();
    else set(row, "relabel", wanted);
    return !isInvalid && wanted !== null;
  };

  const button = (kind, title, act) =>
    html`<button class="action ${kind}" disabled=${!row} aria-pressed=${action === kind} aria-keyshortcuts=${title[0]} onClick=${act}>${title}</button>`;
  const leave = (event) => {
    if (event.key === "Escape") event.target.value = label ?? "";
    const isDone = event.key === "Escape" || (event.key === "Enter" && relabel());
    if (!isDone) return;
    event.preventDefault();
    (document.querySelector(".samples [aria-current=true]") ?? document.querySelector("main")).focus();
    if (event.key === "Enter") moveOn();
  };
  const properties = { ref: picker, "aria-label": "New label", disabled: !row, onChange: ({ target }) => target.value !== "" && relabel(), onKeyDown: leave };
  const choices = names
    ? html`<select ...${properties} value=${label ?? ""}><option value="" disabled>as…</option>${names.map((name, at) => html`<option value=${at}>${name}</option>`)}</select>`
    : html`<input ...${properties} key=${shown} type="number" min="0" max=${classes ? classes - 1 : 2 ** 31} step="1" placeholder="as…" defaultValue=${label ?? ""} />`;
  const keys = html`<kbd>K</kbd> <kbd>D</kbd> ${relabels && html`<kbd>R</kbd> `}mark and move on`;
  return html`
    <div class="marking">
      ${button("keep", "Keep", () => set(row, "keep"))}${button("drop", "Drop", () => set(row, "drop"))}
      ${relabels && html`${button("relabel", "Relabel", relabel)}${choices}`}
    </div>
    ${refused === shown && html`<p class="caution" role="alert">That is no class of this run. Type a whole number from 0${classes > 0 && ` to ${whole(classes - 1)}`}.</p>`}
    <p class="note keys">
      ${last === sample ? "No sample follows in this list" : keys} · <kbd>U</kbd>${" "}
      <button class="link" disabled=${!action} onClick=${() => (resumeKeys(), set({ sample }, null))}>Unmark</button>
    </p>`;
}
