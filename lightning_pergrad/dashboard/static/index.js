// The frame around the views: choosing runs, following TensorBoard's theme, and saying when the data is stale.

import { followMarks } from "./marks.js";
import { ask, followServer, server } from "./server.js";
import { OF_OPTIMIZER, OF_RUN, followState, go, state } from "./state.js";
import { Card, Choices, Note, abbreviator, colour, html, lastWrote, usePinned } from "./ui.js";
import { render as update } from "./vendor/preact.js";
import { VIEWS } from "./views.js";

const SHADES = 6;
const NAME_ROOM = 22;

function App() {
  const { runs } = server;
  // A link names a run by its folder, as it cannot know what TensorBoard calls it.
  const run = state.run === null ? runs?.toSorted((a, b) => b.changed - a.changed)[0] : runs?.find(({ run, folder }) => [run, folder].includes(state.run));
  usePinned(run && run.run !== state.run && { run: run.run });
  if (!runs?.length) return html`<${Trouble} /><main>${runs && html`<${Empty} />`}</main>`;

  const places = state.compare?.includes(run?.run) ? state.compare : [run?.run];
  const short = abbreviator(places.filter(Boolean), NAME_ROOM);
  const shown = places.map((name, at) => ({ name, label: name === "." ? titled(name) : short(name), shade: colour(`run${at % SHADES}`) })).filter(({ name }) => runs.some(({ run }) => run === name));
  const subject = run && { run: run.run, optimizer: state.optimizer };
  const own = shown.find(({ name }) => name === run?.run);
  const offered = Object.entries(VIEWS).filter(([, { file }]) => (file ? run?.files.includes(file) : run?.started !== ""));
  const [current, { draw }] = offered.find(([name]) => name === state.view) ?? offered[0];
  const view = run && html`<${draw} key=${run.run} subject=${subject} run=${{ ...run, ...own }} others=${shown.filter((each) => each !== own)} />`;
  return html`
    <header>
      <nav><${Choices} options=${Object.fromEntries(offered.map(([name, { title }]) => [name, title]))} chosen=${current} choose=${(view) => go({ view })} /></nav>
      ${run?.ended === false && html`<span class="note running" title="It is still running, or was killed.">${lastWrote(run)}</span>`}
      <${RunMenu} run=${run} places=${places} />
      ${run && html`<${OptimizerMenu} run=${run.run} />`}
      ${run && current === "overview" && html`<${Comparison} run=${run.run} places=${places} shown=${shown} />`}
    </header>
    <${Trouble} />
    <main tabindex="-1">${view ?? html`<${Missing} />`}</main>`;
}

/** TensorBoard calls the run in its --logdir itself ".". */
const titled = (name) => (name === "." ? (server.runs.find(({ run }) => run === name)?.folder.split("/").at(-1) ?? name) : name);

const Menu = ({ label, options, chosen, prompt, choose }) => html`
  <label>${label}
    <select aria-label=${label} value=${chosen ?? ""} onChange=${({ target }) => choose(target.value)}>
      ${chosen === null && html`<option value="" disabled>${prompt}</option>`}
      ${options.map((option) => html`<option key=${option} value=${option}>${titled(option)}</option>`)}
    </select>
  </label>`;

function RunMenu({ run, places }) {
  const replaced = (name) => (places.includes(name) ? places : places.map((other) => (other === run?.run ? name : other)));
  const choose = (name) => go({ ...OF_RUN, run: name, compare: places.length > 1 ? replaced(name) : null });
  return html`<${Menu} label="Run" prompt="choose one" options=${server.runs.map(({ run }) => run)} chosen=${run?.run ?? null} choose=${choose} />`;
}

function OptimizerMenu({ run }) {
  const optimizers = ask("optimizers", { run }).value ?? [];
  const choose = (optimizer) => go({ ...OF_OPTIMIZER, optimizer });
  return optimizers.length > 1 && html`<${Menu} label="Optimizer" options=${optimizers} chosen=${state.optimizer ?? optimizers[0]} choose=${choose} />`;
}

function Comparison({ run, places, shown }) {
  const addable = server.runs.map(({ run }) => run).filter((name) => !places.includes(name));
  const add = (name) => go({ compare: places.includes("") ? places.with(places.indexOf(""), name) : [...places, name] });
  const remove = (name) => go({ compare: places.with(places.indexOf(name), "") });
  const chip = ({ name, label, shade }) =>
    html`<button key=${name} class="chip" title=${name} aria-label="Stop comparing with ${name}" style="border-color: ${shade}" onClick=${() => remove(name)}><span class="name">${label}</span>×</button>`;
  return html`
    ${server.runs.length > 1 && html`<${Menu} label="Compare with" prompt="…" options=${shown.length < SHADES ? addable : []} chosen=${null} choose=${add} />`}
    ${shown.filter(({ name }) => name !== run).map(chip)}`;
}

function Trouble() {
  const since = server.heard && ` What you see may be out of date: its last answer came at ${server.heard.toLocaleTimeString()}.`;
  return server.trouble && html`<p class="trouble" role="alert" title=${server.trouble}>A request to TensorBoard failed.${since} Trying again…</p>`;
}

const Missing = () => html`
  <${Card} kind="empty" title="This TensorBoard does not list that run">
    <pre>${state.run}</pre>
    <${Note}>It opens as soon as TensorBoard has found it. If it lies outside the --logdir in use, start TensorBoard on a folder that holds it, or choose another run above.<//>
  <//>`;

const Empty = () => html`
  <${Card} kind="empty" title="No per-sample gradients yet" about="Add the callback to a Trainer, and point TensorBoard at its logs. This tab fills at the first logging step.">
    <pre>${"from lightning_pergrad import PerGradCallback\n\ntrainer = Trainer(callbacks=[PerGradCallback()])"}</pre>
    <${Note}>To try it first, run “pergrad demo” and point TensorBoard at the folder that it prints.<//>
  <//>`;

/** Bring the page up to date. An element that moves or goes would take the keyboard's focus with it. */
function refresh(root) {
  const focused = document.activeElement;
  update(html`<${App} />`, root);
  if (focused === document.body || document.activeElement !== document.body) return;
  const heir = focused.isConnected ? focused : (root.querySelector("[data-item][aria-current=true]") ?? root.querySelector("main"));
  heir.focus({ preventScroll: true });
}

export async function render() {
  const add = (parent, tag, properties) => parent.appendChild(Object.assign(document.createElement(tag), properties));
  const sheets = ["static/vendor/uPlot.min.css", "static/style.css"].map((href) => add(document.head, "link", { rel: "stylesheet", href }));
  await Promise.all(sheets.map((sheet) => new Promise((resolve) => (sheet.onload = sheet.onerror = resolve))));
  const root = add(document.body, "div", { className: "app" });
  add(document.body, "div", { className: "tip", hidden: true });

  // A view may change the state while it is being drawn.
  let due = false;
  const redraw = () => due || ((due = true), queueMicrotask(() => ((due = false), refresh(root))));
  const host = parent.document.body;
  const followTheme = () => (document.documentElement.classList.toggle("dark", host.classList.contains("dark-mode")), redraw());
  new MutationObserver(followTheme).observe(host, { attributeFilter: ["class"] });
  followTheme();
  for (const follow of [followState, followMarks, followServer]) follow(redraw);
}
