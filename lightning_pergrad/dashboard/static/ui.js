// The small parts that all views share. Preact puts text in as text, so no id, preview or name can become markup.

import { server } from "./server.js";
import { address, adjust, go, state } from "./state.js";
import htm from "./vendor/htm.js";
import { useLayoutEffect } from "./vendor/preact-hooks.js";
import { h } from "./vendor/preact.js";

export const html = htm.bind(h);

export const CAUSES = { label: "Suspect label", input: "Odd input", rare: "Rare", duplicate: "Duplicate", empty: "Empty", cut_off: "Cut off", repetition: "Repetition", unlike: "Unlike the rest", swapped: "Swapped", hard: "Hard" };

/** JSON has null for what is not finite. */
export function number(value) {
  if (!Number.isFinite(value)) return "not finite";
  const size = Math.abs(value);
  if (size !== 0 && (size < 1e-3 || size >= 1e6)) return value.toExponential(1).replace(".0e", "e").replace("e+", "e");
  return Number(value.toPrecision(3)).toLocaleString("en-US", { maximumSignificantDigits: 3 });
}

export const whole = (value) => value.toLocaleString("en-US");

export const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;

export const percent = (share) => (share < 0.005 ? "<1%" : `${Math.round(100 * share)}%`);

/** When a run that has not ended last wrote, as a sentence. */
export const lastWrote = ({ changed }) => `The run last wrote at ${new Date(changed / 1000).toLocaleString("en-US", { dateStyle: "medium", timeStyle: "medium" })}.`;

export const who = ({ sample, position }) => (sample === null ? `Position ${position}` : `Sample ${sample}`);

/** A colour of the current theme. */
export const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

/** Put a default into the URL, so that it stays as a live run moves on. `change` is falsy while there is none to put. */
export function usePinned(change) {
  useLayoutEffect(() => void (change && adjust(change)));
}

/** A real link, which can be copied or opened in another window. */
export function Link({ to, children, ...rest }) {
  const onClick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    go(to);
  };
  return html`<a href=${address(to)} target="_top" onClick=${onClick} ...${rest}>${children}</a>`;
}

/** A tile's id. A bare number could pass for a label. */
export const Id = ({ name }) => html`<span class="name id ${/^\d+$/.test(name) ? "index" : ""}">${name}</span>`;

export const Note = ({ children }) => html`<p class="note">${children}</p>`;

export const Card = ({ title, about, kind = "", children }) =>
  html`<section class="card ${kind}"><h2>${title}</h2>${about && html`<${Note}>${about}<//>`}${children}</section>`;

/** What stands in for an answer that has no value. */
export function Waiting({ answer }) {
  if (answer.refusal) return html`<${Card} title="This cannot be shown" about=${answer.refusal} />`;
  return html`<p class="note waiting">${server.trouble ? `This could not be loaded (${server.trouble}).` : "Loading…"}</p>`;
}

/** The way out of a zoom, while there is one. */
export const Zoom = () =>
  state.to !== null && html`<button class="tag zoom" aria-label="Show all steps" onClick=${() => go({ from: null, to: null })}>steps ${whole(state.from)} to ${whole(state.to)} ×</button>`;

export const Choices = ({ options, chosen, choose }) => html`
  <div class="choices">
    ${Object.entries(options).map(([key, label]) => html`<button key=${key} aria-pressed=${key === chosen} onClick=${() => choose(key)}>${label}</button>`)}
  </div>`;

export const Bar = ({ share, kind = "plain" }) => html`<span class="bar"><span class=${kind} style="width: ${Math.max(1, 100 * share)}%" /></span>`;

/** `[name, share]` pairs as labelled bars. */
export const Shares = ({ pairs }) => html`
  <div class="shares">
    ${pairs.map(([name, share]) => html`<span class="name" title=${name}><bdi dir="ltr">${name}</bdi></span><${Bar} share=${share} /><span class="number">${percent(share)}</span>`)}
  </div>`;

/** Each of `ids` without the pieces, as `pattern` cuts them, that all have. */
function withoutShared(ids, pattern) {
  const pieces = ids.map((id) => id.match(pattern) ?? []);
  const shared = pieces.reduce((common, own) => common.intersection(new Set(own)), new Set(pieces[0]));
  return pieces.map((own) => own.map((piece) => (shared.has(piece) ? "…" : piece)).join("").replace(/…+/g, "…"));
}

/** Gives a function that shortens each of `ids` to `room` letters, in the first of several ways that keeps them apart. */
export function abbreviator(ids, room) {
  const all = [...new Set(ids)].filter((id) => id !== null);
  if (all.every((id) => id.length <= room)) return (id) => id;
  const tail = (text) => (text.length > room ? `…${text.slice(1 - room)}` : text);
  const head = (text) => (text.length > room ? `${text.slice(0, room - 1)}…` : text);
  const [folders, words] = [/[^/\\]+|./gs, /\d+|\p{L}+|./gsu].map((pattern) => withoutShared(all, pattern));
  const ways = [all.map(tail), folders.map(tail), words.map(tail), words.map(head), words, all];
  const names = ways.find((way) => new Set(way).size === all.length);
  const short = new Map(all.map((id, at) => [id, names[at]]));
  return (id) => short.get(id);
}

/** Shows `lines` beside the pointer, or hides the tip if there are none. */
export function tip(event, lines) {
  const box = document.querySelector(".tip");
  box.hidden = !lines;
  if (!lines) return;
  box.replaceChildren(...lines.map((line) => Object.assign(document.createElement("div"), { textContent: line })));
  const left = event.clientX + 14 + box.offsetWidth > innerWidth ? event.clientX - 14 - box.offsetWidth : event.clientX + 14;
  box.style.cssText = `left: ${left}px; top: ${Math.min(event.clientY + 14, innerHeight - box.offsetHeight - 8)}px`;
}

const ARROWS = { ArrowUp: [0, -1], ArrowDown: [0, 1], ArrowLeft: [-1, 0], ArrowRight: [1, 0] };

/** The properties of an item in a list that is one stop for Tab. */
export const item = (chosen, first, choose) => ({
  "data-item": true,
  "aria-current": chosen,
  tabIndex: chosen || first ? 0 : -1,
  onClick: () => choose(go),
  onChoose: () => choose(adjust),
  onKeyDown: (event) => ["Enter", " "].includes(event.key) && event.target === event.currentTarget && (event.preventDefault(), choose(go)),
});

export function chooseItem(element) {
  element?.focus();
  element?.dispatchEvent(new Event("choose"));
}

/** Handle the plain keys that are not typed into a field, also while the focus is on TensorBoard's own page. */
export function useKeys(handle) {
  useLayoutEffect(() => {
    const onKey = (event) => {
      const isTyped = event.composedPath()[0].matches?.("input, select, textarea");
      const isShown = frameElement.offsetParent !== null;
      if (isShown && !isTyped && !(event.ctrlKey || event.metaKey || event.altKey || event.defaultPrevented)) handle(event);
    };
    for (const each of [window, parent]) each.addEventListener("keydown", onKey);
    return () => [window, parent].forEach((each) => each.removeEventListener("keydown", onKey));
  });
}

/** A `list`'s key handler: an arrow chooses the nearest item in its direction, from the focused or the chosen one. */
export function moveAmongItems(event, list = event.currentTarget) {
  const items = [...list.querySelectorAll("[data-item]")];
  const from = items.find((element) => element === event.target) ?? list.querySelector("[data-item][aria-current=true]");
  if (!from || !(event.key in ARROWS) || event.altKey || event.metaKey) return;
  event.preventDefault();
  const [across, down] = ARROWS[event.key];
  if (across) return chooseItem(items[items.indexOf(from) + across]);
  const start = from.getBoundingClientRect();
  const ahead = items.map((element) => [element, element.getBoundingClientRect()]).filter(([, box]) => down * (box.top - start.top) > 4);
  const distance = ([, box]) => 1000 * Math.abs(box.top - start.top) + Math.abs(box.left - start.left);
  chooseItem(ahead.sort((a, b) => distance(a) - distance(b))[0]?.[0]);
}
