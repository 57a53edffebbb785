// The frame around the views: choosing runs, following TensorBoard's theme, and refreshing a live run.

import { sweep } from "./charts.js";
import { card, choices, colour, h, note, tip } from "./dom.js";
import { layers } from "./layers.js";
import { overview } from "./overview.js";
import { samples } from "./samples.js";
import { step } from "./step.js";

const VIEWS = { overview, layers, samples, step };
const TITLES = { overview: "Overview", layers: "Layers", samples: "Samples", step: "Step" };
const SHADES = 6;
const REFRESH_MS = 5000;
const ABOUT_ONE_RUN = { optimizer: null, step: null, position: null, sample: null, open: null };

class App {
  state = { view: "overview", run: null, others: new Set(), metric: "norm", search: "", sort: { key: "score", descending: true }, ...ABOUT_ONE_RUN };
  runs = [];
  #answers = new Map();
  #drawing = 0;
  #header = h("header");
  #main = h("main");

  start() {
    document.body.append(this.#header, this.#main);
    return this.#poll(true);
  }

  url(route, parameters = {}) {
    const all = Object.entries({ run: this.state.run, optimizer: this.state.optimizer, ...parameters });
    return `${route}?${new URLSearchParams(all.filter(([, value]) => value !== null))}`;
  }

  get(route, parameters) {
    const url = this.url(route, parameters);
    if (!this.#answers.has(url)) this.#answers.set(url, request(url));
    return this.#answers.get(url);
  }

  /** Of the chosen run, or of another with the same optimizer if it has that one. */
  async overview(run = this.state.run) {
    const first = await this.get("overview", { run, optimizer: null });
    const { optimizer } = this.state;
    return optimizer !== first.optimizer && first.optimizers.includes(optimizer) ? this.get("overview", { run }) : first;
  }

  /** The chosen run, and then those that it is compared with. */
  compared() {
    const { run, others } = this.state;
    const names = [run, ...[...others].filter((name) => name !== run && this.runs.some((known) => known.run === name))];
    return names.map((name, index) => ({ name, shade: colour(`run${index % SHADES}`) }));
  }

  async go(change = {}) {
    const sameView = (change.view ?? this.state.view) === this.state.view;
    Object.assign(this.state, change);
    const drawing = ++this.#drawing;
    let [content, optimizers] = [null, []];
    try {
      if (this.runs.length) [content, { optimizers }] = await Promise.all([VIEWS[this.state.view](this), this.overview()]);
    } catch (error) {
      content = card("This run cannot be shown", error.message);
    }
    if (drawing !== this.#drawing) return;
    const scrolled = () => [...this.#main.querySelectorAll(".scroll, .map")];
    const offsets = sameView ? scrolled().map((element) => element.scrollTop) : [];
    this.#header.hidden = !this.runs.length;
    this.#header.replaceChildren(...this.#controls(optimizers));
    this.#main.replaceChildren(...[content ?? empty()].flat());
    scrolled().forEach((element, index) => (element.scrollTop = index && "step" in change ? 0 : (offsets[index] ?? 0)));
    sweep();
    tip();
  }

  #controls(optimizers) {
    const { state } = this;
    const select = (label, options, chosen, choose) =>
      h("label", label, h("select", { ariaLabel: label, onchange: ({ target }) => choose(options[target.selectedIndex]) }, options.map((option) => h("option", { selected: option === chosen }, String(option)))));
    const names = this.runs.map(({ run }) => run);
    const comparing = this.compared().slice(1);
    const addable = names.filter((name) => name !== state.run && !state.others.has(name));
    const chip = ({ name, shade }) => h("button.chip", { title: "Stop comparing", style: `border-color: ${shade}`, onclick: () => (state.others.delete(name), this.go()) }, h("span.name", name), "×");
    return [
      h("nav", choices(TITLES, state.view, (view) => this.go({ view }))),
      select("Run", names, state.run, (run) => this.go({ run, ...ABOUT_ONE_RUN })),
      optimizers.length > 1 && select("Optimizer", optimizers, state.optimizer, (optimizer) => this.go({ ...ABOUT_ONE_RUN, optimizer })),
      state.view === "overview" && [addable.length > 0 && select("Compare with", ["…", ...addable], null, (name) => (state.others.add(name), this.go())), comparing.map(chip)],
    ].flat(2).filter(Boolean);
  }

  /** A refresh waits while the user types or has a menu open. */
  async #poll(first = false) {
    try {
      const busy = document.hasFocus() && document.activeElement.matches("input, select");
      const runs = first || !(busy || document.hidden) ? await request("runs") : this.runs;
      const relevant = (all) => JSON.stringify(all.map((run) => (run.run === this.state.run || this.state.others.has(run.run) ? run : run.run)));
      const changed = relevant(runs) !== relevant(this.runs);
      this.runs = runs;
      if (first || changed) {
        this.#answers.clear();
        const latest = runs.toSorted((a, b) => b.changed - a.changed)[0]?.run ?? null;
        await this.go(runs.some(({ run }) => run === this.state.run) ? {} : { run: latest, ...ABOUT_ONE_RUN });
      }
    } catch (error) {
      if (first) this.#main.replaceChildren(card("TensorBoard did not answer", error.message));
    }
    // TensorBoard lists runs only once it has loaded them, so look again soon while there are none.
    setTimeout(() => this.#poll(), this.runs.length ? REFRESH_MS : REFRESH_MS / 10);
  }
}

async function request(url) {
  const response = await fetch(url);
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

function empty() {
  const code = "from lightning_pergrad import PerGradCallback\n\ntrainer = Trainer(callbacks=[PerGradCallback()])";
  const demo = "To try it first, run “pergrad demo” and point TensorBoard at the folder that it prints.";
  return h(".empty", card("No per-sample gradients yet", "Add the callback to a Trainer that logs to TensorBoard. This tab fills at the first logging step.", h("pre", code), note(demo)));
}

export async function render() {
  const sheets = ["static/vendor/uPlot.min.css", "static/style.css"].map((href) => document.head.appendChild(h("link", { rel: "stylesheet", href })));
  await Promise.all(sheets.map((sheet) => new Promise((resolve) => (sheet.onload = sheet.onerror = resolve))));
  const app = new App();
  const host = parent.document.body;
  const followTheme = () => document.documentElement.classList.toggle("dark", host.classList.contains("dark-mode"));
  followTheme();
  await app.start();
  new MutationObserver(() => document.documentElement.classList.contains("dark") !== followTheme() && app.go()).observe(host, { attributeFilter: ["class"] });
}
