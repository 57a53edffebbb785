// What the user has decided about samples. Marks stay in the browser's storage, as the server writes nothing.

/** Holds the marks while the browser refuses to store them. */
const unsaved = new Map();
let changed = () => {};

const key = (run) => `pergrad.marks ${run.folder} ${run.started}`;

/** For each sample that is marked: `{action, label, cell}`, where `cell` is its id as the sample table writes it. */
export function marksOf(run) {
  try {
    return new Map(unsaved.get(key(run)) ?? JSON.parse(localStorage.getItem(key(run))));
  } catch {
    return new Map();
  }
}

export const areSaved = (run) => !unsaved.has(key(run));

/** Give `rows` an action, or take theirs away with null. `label` is the new class. */
export function mark(run, rows, action, label = null) {
  const marks = marksOf(run);
  for (const row of rows) {
    if (action) marks.set(row.sample, { action, label, cell: row.cell });
    else marks.delete(row.sample);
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
  const quoted = (cell) => (/[",;\r\n]/.test(cell) ? `"${cell.replaceAll('"', '""')}"` : cell);
  const lines = [...marksOf(run).values()].map(({ cell, action, label }) => `${quoted(cell)},${action},${label ?? ""}\r\n`);
  const href = URL.createObjectURL(new Blob(["sample,action,label\r\n", ...lines], { type: "text/csv" }));
  Object.assign(document.createElement("a"), { href, download: "marks.csv" }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60000);
}

export function followMarks(listener) {
  changed = listener;
  addEventListener("storage", listener);
}
