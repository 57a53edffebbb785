// Where the user is. All of it lives in TensorBoard's URL, as `#pergrad&pergrad.view=step&pergrad.step=43`.

const TAB = "pergrad";
const text = (said) => said;
const count = (said) => (/^\d{1,15}$/.test(said) ? Number(said) : undefined);
const oneOf = (...names) => (said) => names.find((name) => name === said);

function strings(said) {
  try {
    return JSON.parse(said).map(String);
  } catch {
    return undefined;
  }
}

/** How each field is read, and its value where the URL lacks it or has nonsense. */
const FIELDS = {
  run: [text, null],
  view: [text, "overview"],
  // The runs on the charts. Each has the colour of its place, and one that is removed leaves "" behind.
  compare: [strings, null],
  optimizer: [count, null],
  from: [count, null],
  to: [count, null],
  metric: [oneOf("norm", "variance", "noise"), "norm"],
  // The modules that are folded or opened against their default.
  toggled: [strings, null],
  // The sources on the charts, which keep their places as the runs do, and the one whose samples are listed.
  drawn: [strings, null],
  group: [text, null],
  cause: [text, null],
  search: [text, ""],
  sort: [text, null],
  rows: [count, null],
  sample: [text, null],
  step: [count, null],
  position: [count, null],
  query: [count, 0],
  by: [oneOf("similarity", "influence"), "similarity"],
};

/** What means nothing in another optimizer, and in another run. */
export const OF_OPTIMIZER = { step: null, position: null };
export const OF_RUN = { ...OF_OPTIMIZER, optimizer: null, from: null, to: null, toggled: null, drawn: null, group: null, cause: null, search: "", sort: null, rows: null, sample: null, query: null };

const isOurs = (part) => part.startsWith(`${TAB}.`);
const parts = () => parent.location.hash.slice(1).split("&").filter(Boolean);

function decode(said) {
  try {
    return decodeURIComponent(said);
  } catch {
    return said;
  }
}

function read() {
  const given = new Map(parts().filter(isOurs).map((part) => part.slice(TAB.length + 1).split("=")));
  const field = ([name, [parse, usual]]) => [name, (given.get(name) === undefined ? usual : parse(decode(given.get(name)))) ?? usual];
  const fields = Object.fromEntries(Object.entries(FIELDS).map(field));
  return { ...fields, ...zoomOf(fields) };
}

/** A zoom has both its ends, in order and apart. */
function zoomOf({ from, to }) {
  if (to === null) return { from: null };
  const [first, last] = [from ?? 0, to].sort((a, b) => a - b);
  return { from: first, to: Math.max(last, first + 1) };
}

export let state = read();
let changed = () => {};

/** TensorBoard's URL with `change` made. What the other tabs keep in it stays. */
export function address(change) {
  const unusual = Object.entries({ ...state, ...change }).filter(([name, value]) => value !== null && value !== FIELDS[name][1]);
  const ours = unusual.map(([name, value]) => `${TAB}.${name}=${encodeURIComponent(Array.isArray(value) ? JSON.stringify(value) : value)}`);
  const others = parts().filter((part) => !isOurs(part));
  const url = new URL(parent.location.href);
  url.hash = [...(others.length ? others : [TAB]), ...ours].join("&");
  return url.href;
}

function move(change, method) {
  const url = address(change);
  if (url !== parent.location.href) parent.history[method](parent.history.state, "", url);
  state = read();
  changed();
}

/** Go somewhere that Back returns from. */
export const go = (change) => move(change, "pushState");

/** Change something too small for Back to stop at. */
export const adjust = (change) => move(change, "replaceState");

export function followState(listener) {
  changed = listener;
  const reread = () => ((state = read()), changed());
  for (const event of ["popstate", "hashchange"]) parent.addEventListener(event, reread);
}
