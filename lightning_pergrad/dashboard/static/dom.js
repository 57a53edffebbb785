// Building elements. Text only ever goes in as text, so that no id, preview or name can become markup.

/** `h("td.number", {title: "…"}, child, …)`. Properties are optional, and empty children are skipped. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag || "div");
  element.classList.add(...classes);
  if (rest[0]?.constructor === Object) Object.assign(element, rest.shift());
  element.append(...rest.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

export function number(value) {
  if (value === null || value === undefined || !Number.isFinite(value)) return "not finite";
  const size = Math.abs(value);
  if (size !== 0 && (size < 1e-3 || size >= 1e6)) return value.toExponential(1).replace(".0e", "e").replace("e+", "e");
  return Number(value.toPrecision(3)).toLocaleString("en-US", { maximumSignificantDigits: 3 });
}

export const whole = (value) => value.toLocaleString("en-US");

export const who = ({ sample, position }) => (sample === null ? `position ${position}` : `sample ${sample}`);

export const link = (label, onclick) => h("button.link", { onclick }, label);

export const note = (text) => h("p.note", text);

export const card = (title, explanation, ...content) => h("section.card", h("h2", title), explanation && note(explanation), content);

export function preview(shown, size = "small") {
  if (!shown) return null;
  if (!shown.png) return h(`span.words.${size}`, { title: shown.text }, shown.text);
  return h(`img.picture.${size}`, { src: `data:image/png;base64,${shown.png}`, alt: shown.caption, title: shown.caption });
}

export function bar(share, kind = "plain") {
  return h("span.bar", h(`span.${kind}`, { style: `width: ${Math.max(1, 100 * share)}%` }));
}

/** `[name, share]` pairs as labelled bars. */
export function shares(pairs) {
  const percent = (share) => (share < 0.005 ? "<1%" : `${Math.round(100 * share)}%`);
  return h(".shares", pairs.map(([name, share]) => [h("span.name", { title: name }, name), bar(share), h("span.number", percent(share))]));
}

export function choices(options, chosen, choose) {
  const button = ([key, label]) => h("button", { ariaPressed: String(key === chosen), onclick: () => choose(key) }, label);
  return h(".choices", Object.entries(options).map(button));
}

/** Shows `lines` beside the pointer, or hides the tip if there are none. */
export function tip(event, lines) {
  const box = document.querySelector(".tip") ?? document.body.appendChild(h(".tip"));
  box.hidden = !lines;
  if (!lines) return;
  box.replaceChildren(...lines.map((line) => h("div", line)));
  const left = event.clientX + 14 + box.offsetWidth > innerWidth ? event.clientX - 14 - box.offsetWidth : event.clientX + 14;
  box.style.cssText = `left: ${left}px; top: ${Math.min(event.clientY + 14, innerHeight - box.offsetHeight - 8)}px`;
}

/** A colour of the current theme. */
export const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
