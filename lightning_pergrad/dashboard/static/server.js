// What the server has said. Views ask as they draw, get the latest answer at once, and are drawn again on a newer one.

import { useRef } from "./vendor/preact-hooks.js";

const POLL_MS = 3000;
const PATIENCE_MS = 30000;
const KEPT = 40;
const LONGEST_URL = 2000;

/** `runs` is null until the first answer. `heard` is when the server last answered. */
export const server = { runs: null, heard: null, trouble: null };

/** By URL, least recently asked first. */
const answers = new Map();
let changed = () => {};

export const url = (route, parameters) => `${route}?${new URLSearchParams(Object.entries(parameters).filter(([, value]) => value !== null && value !== ""))}`;

/** `{value}`, or `{refusal}` with the server's reason. Throws where trying again may help. */
export async function request(address, body = null) {
  if (!body && address.length > LONGEST_URL) [address, body] = [address.split("?")[0], new URLSearchParams(address.split("?")[1])];
  const response = await fetch(address, { method: body ? "POST" : "GET", body, cache: "no-store", signal: AbortSignal.timeout(PATIENCE_MS) });
  if (response.status === 400) return { refusal: await response.text() };
  if (!response.ok) throw new Error(`status ${response.status}`);
  return { value: await response.json() };
}

async function load(address, answer, version) {
  answer.loading = true;
  try {
    Object.assign(answer, { value: undefined, refusal: undefined, version }, await request(address));
  } catch (error) {
    answer.failed = true;
    server.trouble = error.message;
  }
  answer.loading = false;
  changed();
}

/** `{value, refusal}`, both undefined until the first answer. It is fetched again whenever the run's files change. */
export function ask(route, parameters) {
  const address = url(route, parameters);
  const answer = answers.get(address) ?? {};
  answers.delete(address);
  answers.set(address, answer);
  if (answers.size > KEPT) answers.delete(answers.keys().next().value);
  const run = server.runs.find(({ run }) => run === parameters.run);
  const version = `${run?.changed} ${run?.size}`;
  if (answer.version !== version && !answer.loading && !answer.failed) load(address, answer, version);
  return answer;
}

/**
 * As `ask`, but while only `details` have changed the earlier answer stands in, so that nothing on the page is lost.
 * It waits for one request before it makes the next, as when the user types.
 */
export function useAnswer(route, subject, details = {}) {
  const held = useRef({}).current;
  const key = url(route, subject);
  if (held.key !== key || !held.asked.loading) held.asked = ask(route, { ...subject, ...details });
  if (held.key !== key || held.asked.version !== undefined) Object.assign(held, { key, answer: held.asked });
  return held.answer;
}

export async function followServer(listener) {
  changed = listener;
  if (!document.hidden || !server.runs) {
    const before = JSON.stringify(server.runs);
    const troubled = server.trouble !== null;
    try {
      const { value, refusal } = await request("runs");
      if (refusal) throw new Error(refusal);
      Object.assign(server, { runs: value, heard: new Date() });
      const failed = [...answers.values()].filter((answer) => answer.failed);
      for (const answer of failed) answer.failed = false;
      if (!failed.length) server.trouble = null;
    } catch (error) {
      server.trouble = error.message;
    }
    if (troubled || server.trouble || JSON.stringify(server.runs) !== before) changed();
  }
  // TensorBoard lists runs only once it has loaded them, so look again soon while there are none.
  setTimeout(() => followServer(listener), server.runs?.length && !server.trouble ? POLL_MS : POLL_MS / 3);
}
