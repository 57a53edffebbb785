// What the user has decided about samples. The server writes nothing, so marks are in the browser's storage, and go
// elsewhere as a file.

import { request, url } from "./server.js";
import { counted, whole } from "./ui.js";

/** Holds the marks while the browser refuses to store them. */
const unsaved = new Map();
let changed = () => {};

const key = (run) => `pergrad.marks ${run.folder} ${run.started}`;

/** For each sample that is marked: `{action, label, cell, base}`, where `cell` is its id as a CSV file must have it. */
export function marksOf(run) {
  try {
    return new Map(unsaved.get(key(run)) ?? JSON.parse(localStorage.getItem(key(run))));
  } catch {
    return new Map();
  }
}

export const areSaved = (run) => !unsaved.has(key(run));

/** Give each row its `action` and new `label`, or with a null action take its mark away. */
export function mark(run, rows) {
  const marks = marksOf(run);
  for (const { sample, action, label = null, cell, base_index: base } of rows) {
    if (action) marks.set(sample, { action, label, cell, base });
    else marks.delete(sample);
  }
  try {
    localStorage.setItem(key(run), JSON.stringify([...marks]));
    unsaved.delete(key(run));
  } catch {
    unsaved.set(key(run), marks);
  }
  changed();
}

export function download(run) {
  const marks = [...marksOf(run).values()];
  const width = marks.some(({ base }) => Number.isInteger(base)) ? 4 : 3;
  const quoted = (cell) => (/[",;\t\r\n]/.test(cell) ? `"${cell.replaceAll('"', '""')}"` : cell);
  const rows = [["sample", "action", "label", "base_index"], ...marks.map(({ cell, action, label, base }) => [quoted(cell), action, label, base])];
  const text = rows.map((row) => `${row.slice(0, width).join(",")}\r\n`).join("");
  // Without a byte order mark, a spreadsheet garbles accents.
  const href = URL.createObjectURL(new Blob([/\P{ASCII}/u.test(text) ? "\ufeff" : "", text], { type: "text/csv" }));
  Object.assign(document.createElement("a"), { href, download: "marks.csv" }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60000);
}

/** Add the marks of a `file`, or without one those in the run's folder. Returns what to tell the user. */
export async function load(run, file = null) {
  const name = file?.name ?? "the run's marks.csv";
  const sent = request(url("marks", { run: run.run, name }), file);
  const { value, refusal } = await sent.catch((error) => ({ refusal: `TensorBoard did not answer (${error.message}).` }));
  if (refusal) return `No marks were loaded. ${refusal}`;
  const own = marksOf(run);
  const differs = ({ sample, action, label }) => own.has(sample) && (own.get(sample).action !== action || own.get(sample).label !== label);
  const conflicts = value.marks.filter(differs).length;
  const replaces = conflicts > 0 && confirm(`${counted(conflicts, "sample")} in ${name} already had another mark here. Take the file's?`);
  const taken = value.marks.filter((row) => replaces || !differs(row));
  mark(run, taken);
  const kept = conflicts > 0 && !replaces && `${whole(conflicts)} kept the mark that they had here.`;
  const strangers = value.unlisted > 0 && `This run's table lacks ${whole(value.unlisted)} of their samples.`;
  return [`Loaded ${counted(taken.length, "mark")} from ${name}.`, kept, strangers].filter(Boolean).join(" ");
}

export function followMarks(listener) {
  changed = listener;
  addEventListener("storage", listener);
}
