// An example as a person would look at it: a picture with its mask or boxes, a series, a table's row, or text by token.

import { Choices, Note, html, number, whole } from "./ui.js";
import { useState } from "./vendor/preact-hooks.js";

/** A value of a table's row is marked at this many deviations from its column's median. */
const EXTREME = 3;
/** A thumbnail has this many tokens before the worst, and this many in all. */
const [LEAD, BRIEF] = [10, 48];
/** What is stored for a token's loss or gradient that is not finite. */
const SPOILED = 1e38;
/** A token without text is left out if its shade is no stronger than this. */
const FAINT = 0.25;
const SHADINGS = { part: "Part", loss: "Loss", gradient: "Gradient" };

const source = (png) => `data:image/png;base64,${png}`;

const firstShading = (tokens) => Object.keys(SHADINGS).find((name) => tokens?.[name]);

/** Whether it needs more width than a picture does. */
export const isWide = (shown) => Boolean(shown && !shown.png);

export const whyNoPreview = ({ ended }) =>
  ended === false ? "It has no preview yet. Until the fit ends, only suspects get one." : "No preview was kept of it.";

export function Thumbnail({ shown }) {
  if (!shown) return html`<span class="picture absent">no preview</span>`;
  if (shown.png) return html`<${Picture} shown=${shown} />`;
  if (shown.series) return html`<${Series} series=${shown.series} />`;
  if (shown.row) return html`<${Row} row=${shown.row.slice(0, 4)} />`;
  const tokens = !shown.custom && shown.tokens;
  return html`<span class="words brief">${tokens ? html`<${Tokens} tokens=${tokens} by=${firstShading(tokens)} brief />` : (shown.brief ?? shown.text)}</span>`;
}

export function Preview({ shown }) {
  const [chosen, choose] = useState(null);
  if (!shown) return null;
  const { png, target_png: target, series, row, tokens, text, caption, usual, custom } = shown;
  const by = tokens?.[chosen] ? chosen : firstShading(tokens);
  const content = () => {
    if (png) return html`<div class="pictures"><${Picture} shown=${shown} labelled />${target && html`<${Picture} shown=${{ png: target, caption: "target" }} />`}</div>`;
    if (series) return html`<${Series} series=${series} />`;
    if (row) return html`<${Row} row=${row} />`;
    return (custom || !tokens) && html`<p class="words">${text}</p>`;
  };
  const when = by === "part" ? " in the score" : Number.isInteger(tokens?.step) ? ` at step ${whole(tokens.step)}` : "";
  const shading = by && `Shaded by each token's ${by}${when}${tokens.loss?.includes(null) ? "; grey tokens are not targets" : ""}`;
  const notes = [caption, usual && `targets usually lie between ${number(usual[0])} and ${number(usual[1])}`, target && "the target is on the right", series?.target.length > 0 && "the target follows in orange", shading].filter(Boolean);
  return html`
    <div class="preview">
      ${content()}
      ${tokens && html`<p class="words"><${Tokens} tokens=${tokens} by=${by} /></p>`}
      <${Note}>${notes.join(" · ")}<//>
      ${tokens?.loss && tokens.gradient && html`<${Choices} options=${{ loss: SHADINGS.loss, gradient: SHADINGS.gradient }} chosen=${by} choose=${choose} />`}
    </div>`;
}

function Picture({ shown: { png, mask, boxes = [], caption }, labelled = false }) {
  const box = ([left, top, right, bottom, label]) =>
    html`<span class="box" style="inset: ${100 * top}% ${100 - 100 * right}% ${100 - 100 * bottom}% ${100 * left}%">${labelled && label && html`<em>${label}</em>`}</span>`;
  // A PNG's header has its width and height. Masks and boxes lie over a frame of the same shape.
  const header = new DataView(Uint8Array.from(atob(png.slice(0, 32)), (letter) => letter.charCodeAt(0)).buffer);
  const [width, height] = [16, 20].map((at) => header.getUint32(at));
  const side = Math.max(width, height);
  return html`
    <span class="picture">
      <span class="frame" style="width: ${(100 * width) / side}%; height: ${(100 * height) / side}%">
        <img src=${source(png)} alt=${caption} />${mask && html`<img class="mask" src=${source(mask)} alt="its mask" />`}${boxes.map(box)}
      </span>
    </span>`;
}

function Series({ series: { input, target, length, target_length: following } }) {
  const known = [...input, ...target].flat().filter((value) => value !== null);
  const [low, high] = known.length ? [Math.min(...known), Math.max(...known)] : [0, 1];
  const split = (100 * length) / (length + (target.length ? following : 0));
  const path = (kind, from, to) => (values) => {
    const point = (value, at) => `${from + ((to - from) * (at + 0.5)) / values.length},${high > low ? 95 - (90 * (value - low)) / (high - low) : 50}`;
    const parts = values.map((value, at) => (value === null ? "" : (values[at - 1] ?? null) === null ? `M${point(value, at)}h0` : `L${point(value, at)}`));
    const gaps = values.map((value, at) => (value === null ? `M${point(high, at)}V95` : ""));
    return html`<path class=${kind} d=${parts.join("")} /><path class="gaps" d=${gaps.join("")} />`;
  };
  return html`
    <span class="series">
      <span class="scale"><span>${number(high)}</span><span>${number(low)}</span></span>
      <svg viewBox="0 0 100 100" preserveAspectRatio="none" role="img" aria-label="a series from ${number(low)} to ${number(high)}">
        ${input.map(path("input", 0, split))}${target.map(path("target", split, 100))}
      </svg>
      <span class="span"><span>0</span><span>${whole(length + (target.length ? following : 0) - 1)}</span></span>
    </span>`;
}

function Row({ row }) {
  const field = ([column, value, deviations]) => html`
    <span class="field ${value === null || Math.abs(deviations) >= EXTREME ? "extreme" : ""}">
      <span class="name">${column}</span><span class="number">${number(value)}</span>
      <span class="number">${deviations !== null && `${deviations > 0 ? "+" : ""}${number(Number(deviations.toFixed(1)))} σ`}</span>
    </span>`;
  return html`<span class="fields">${row.map(field)}</span>`;
}

/** A token must take up room for its shade to be seen. One that is only a part of a character has no text. */
function visible(text, brief) {
  const shown = text.replace(/\r?\n/g, brief ? "↵" : "↵\n").replaceAll("\t", "⇥");
  return /^[\p{Cc}\p{Cf}\p{M}]*$/u.test(shown) ? `${shown}◌` : shown;
}

/** In `brief`, only those around the worst. */
function Tokens({ tokens, by, brief = false }) {
  const sizes = tokens[by] ?? [];
  const largest = Math.max(0, ...sizes.filter((size) => size < SPOILED));
  const start = brief ? Math.max(0, sizes.indexOf(Math.max(...sizes)) - LEAD) : 0;
  const token = (text, offset) => {
    const at = start + offset;
    const title = Object.keys(SHADINGS).filter((name) => (tokens[name]?.[at] ?? null) !== null).map((name) => `${name} ${number(tokens[name][at] < SPOILED ? tokens[name][at] : null)}`);
    const kind = sizes[at] >= SPOILED ? "spoiled" : tokens.loss?.[at] === null ? "prompt" : "";
    const share = Math.min(1, Math.max(0, sizes[at] ?? 0) / (largest || 1));
    return html`<span class="token ${kind}" style="--share: ${share}" title=${title.join(", ")}>${text || share > FAINT ? visible(text, brief) : ""}</span>`;
  };
  return [start > 0 && "… ", tokens.text.slice(start, brief ? start + BRIEF : undefined).map(token)];
}
