// Charts over steps, on a log scale. One plot lives as long as its chart is on the page, and is given new data.

import { go, state } from "./state.js";
import { colour, html, number, tip, whole } from "./ui.js";
import { useLayoutEffect, useRef } from "./vendor/preact-hooks.js";
import uPlot from "./vendor/uPlot.esm.js";

const REACH = 9;
/** Values for the edge of a band that has no end. They do not widen the axis. */
export const [BOTTOM, TOP] = [1e-300, 1e300];

/**
 * `lines`: `{label, steps, values, stroke, width, dash, dots, reach}`. One without a width only bounds a band. One with a
 *   `reach` widens the axis to no more than that factor beyond the lines without.
 * `bands`: `{between: [upper, lower], fill}`, by index into `lines`.
 * `points`: `{step, value, lines, choose}`. One whose value is null is not finite, and sits at the top.
 * `broken`: for each run, `{step, shade, name}` from which nothing is finite. Without a shade, it holds for the whole chart.
 * `zooms`: whether it follows the zoom in the URL.
 */
export function Chart({ label, lines, bands = [], points = [], height = 260, broken = [], zooms = false }) {
  const holder = useRef();
  const shown = useRef({}).current;
  const data = uPlot.join(lines.map((line) => [line.steps, line.values.map((value) => (value > 0 ? value : null))]), lines.map(() => [0, 1]));
  const [first, last] = extent([...data[0], ...points.map((point) => point.step)]);
  const margin = Math.max((last - first) / 100, 0.5);
  const steps = zooms && state.to !== null ? [state.from, state.to] : [first - margin, last + margin];
  Object.assign(shown, { label, lines, bands, points, height, broken, zooms, steps, values: fit(lines, points, steps) });

  const looks = JSON.stringify([colour("grid"), bands, lines.map(({ stroke, width, dash }) => [stroke, width, dash])]);
  useLayoutEffect(() => {
    const element = holder.current;
    const plot = (shown.plot = new uPlot({ ...options(shown), width: element.clientWidth }, data, element));
    const resize = () => element.clientWidth && element.clientWidth !== plot.width && plot.setSize({ width: element.clientWidth, height });
    const observer = new ResizeObserver(() => requestAnimationFrame(resize));
    observer.observe(element);
    return () => (observer.disconnect(), plot.destroy(), tip());
  }, [looks]);
  useLayoutEffect(() => shown.plot.setData(data));

  const described = `${label} from ${number(shown.values[0])} to ${number(shown.values[1])}, steps ${whole(Math.max(0, Math.ceil(steps[0])))} to ${whole(Math.floor(steps[1]))}`;
  return html`<div class="chart" ref=${holder} style="height: ${height}px" role="img" aria-label=${described} />`;
}

/** `[kind, colour, label]` triples, where the kind is line, thin, dashed, dotted, band or dot. */
export const Legend = ({ entries }) =>
  html`<div class="legend">${entries.filter(Boolean).map(([kind, shade, label]) => html`<span><i class=${kind} style="color: ${shade}" />${label}</span>`)}</div>`;

function extent(values, otherwise = 0) {
  if (!values.length) return [otherwise, otherwise];
  return values.reduce(([low, high], value) => [Math.min(low, value), Math.max(high, value)], [Infinity, -Infinity]);
}

/** The ends of the value axis, from what lies between the steps in view. */
function fit(lines, points, [from, to]) {
  const inView = ({ steps, values }) => {
    const inside = values.filter((_, at) => steps[at] >= from && steps[at] <= to);
    // Between two logged steps, the line that joins them is all there is to see.
    const next = steps.findIndex((step) => step > to);
    return (inside.length || next < 1 ? inside : values.slice(next - 1, next + 1)).filter((value) => value > BOTTOM && value < TOP);
  };
  const marked = points.filter(({ step, value }) => step >= from && step <= to && value > 0).map(({ value }) => value);
  const [low, high] = extent([...lines.filter((line) => !line.reach).flatMap(inView), ...marked], 1);
  const outer = lines.filter((line) => line.reach).flatMap((line) => inView(line).map((value) => Math.min(Math.max(value, low / line.reach), high * line.reach)));
  const [lowest, highest] = extent([low, high, ...outer]);
  const room = Math.max(1.5, (highest / lowest) ** 0.04);
  return [lowest / room, highest * room];
}

function options(shown) {
  const font = "12px Roboto, system-ui, sans-serif";
  const axis = { stroke: colour("muted"), grid: { stroke: colour("grid"), width: 1 }, ticks: { show: false }, font, labelFont: font, labelSize: 18 };
  const series = ({ stroke, width = 0, dash, dots }) => ({
    stroke,
    width,
    dash,
    // A value between two gaps has no line to show it.
    points: { show: false, size: 5, fill: stroke, filter: (plot, index) => (width ? alone(plot.data[index], dots) : null) },
  });
  return {
    height: shown.height,
    legend: { show: false },
    padding: [12, 20, 0, 0],
    cursor: { y: false, points: { show: false }, drag: { x: shown.zooms, setScale: false, dist: 6 }, bind: { dblclick: () => null } },
    scales: { x: { time: false, range: () => shown.steps }, y: { distr: 3, range: () => shown.values } },
    axes: [
      { ...axis, label: "step", size: 28, space: () => (shown.steps[1] < 1e4 ? 48 : 70), incrs: stepIncrements() },
      { ...axis, label: `${shown.label} (log scale)`, size: 58, splits: () => ticks(...shown.values), filter: (_, all) => all, values: (_, all) => all.map(number) },
    ],
    series: [{}, ...shown.lines.map(series)],
    bands: shown.bands.map(({ between, fill }) => ({ series: between.map((index) => index + 1), fill })),
    hooks: { draw: [(plot) => (drawBroken(plot, shown), drawPoints(plot, shown))], ready: [(plot) => followPointer(plot, shown)], setSelect: [zoom] },
  };
}

function alone(values, all) {
  const own = [...values.keys()].filter((at) => values[at] !== undefined);
  return own.filter((at, place) => values[at] && (all || !(values[own[place - 1]] || values[own[place + 1]])));
}

function zoom(plot) {
  const { left, width } = plot.select;
  if (!width) return;
  plot.setSelect({ left: 0, width: 0 }, false);
  const from = Math.max(0, Math.floor(plot.posToVal(left, "x")));
  go({ from, to: Math.max(from + 1, Math.round(plot.posToVal(left + width, "x"))) });
}

const stepIncrements = () => [...Array(10).keys()].flatMap((power) => [1, 2, 5].map((digit) => digit * 10 ** power));

function ticks(from, to) {
  const decades = Math.log10(to / from);
  const digits = decades > 3 ? [1] : decades > 1 ? [1, 2, 5] : [1, 1.5, 2, 3, 5, 7];
  const stride = Math.ceil(decades / 7) || 1;
  const found = [];
  for (let power = stride * Math.floor(Math.log10(from) / stride); 10 ** power <= to; power += stride) {
    found.push(...digits.map((digit) => digit * 10 ** power).filter((value) => value >= from && value <= to));
  }
  return found;
}

const place = (plot, { step, value }, onCanvas) => [plot.valToPos(step, "x", onCanvas), plot.valToPos(value ?? plot.scales.y.max, "y", onCanvas)];

function drawBroken(plot, { broken }) {
  const { ctx, bbox } = plot;
  const right = bbox.left + bbox.width;
  ctx.save();
  ctx.font = `${12 * devicePixelRatio}px Roboto, system-ui, sans-serif`;
  for (const [place, { step, shade }] of broken.entries()) {
    const left = Math.max(bbox.left, plot.valToPos(step, "x", true));
    if (left > right) continue;
    // Among several runs, each gets a strip of its own along the top.
    const [top, height] = shade ? [bbox.top + 18 * place * devicePixelRatio, 16 * devicePixelRatio] : [bbox.top, bbox.height];
    ctx.fillStyle = `${shade ?? colour("flag")}${shade ? "38" : "1c"}`;
    ctx.fillRect(left, top, right - left, height);
    Object.assign(ctx, { fillStyle: shade ?? colour("flag"), textAlign: "center", textBaseline: "middle" });
    if (right - left > 70 * devicePixelRatio) ctx.fillText("not finite", (left + right) / 2, top + height / 2);
  }
  ctx.restore();
}

function drawPoints(plot, { points }) {
  const { ctx, bbox } = plot;
  const radius = (points.length > 2000 ? 1.5 : 3.5) * devicePixelRatio;
  ctx.save();
  Object.assign(ctx, { fillStyle: colour("flag"), globalAlpha: 0.85 });
  for (const point of points) {
    const [x, y] = place(plot, point, true);
    if (x < bbox.left || x > bbox.left + bbox.width) continue;
    ctx.beginPath();
    if (point.value === null) for (const [dx, dy] of [[0, -7], [6, 4], [-6, 4]]) ctx.lineTo(x + dx * devicePixelRatio, y + dy * devicePixelRatio);
    else ctx.arc(x, y, radius, 0, 2 * Math.PI);
    ctx.fill();
  }
  ctx.restore();
}

function followPointer(plot, shown) {
  const nearest = ({ offsetX, offsetY }) => {
    let [best, shortest] = [null, REACH];
    for (const point of shown.points) {
      const [x, y] = place(plot, point, false);
      const distance = Math.hypot(x - offsetX, y - offsetY);
      if (distance < shortest) [best, shortest] = [point, distance];
    }
    return best;
  };
  // Runs may log at different steps. A line that has no value at this one gives its nearest, if it reaches that far.
  const readout = (index) => {
    const step = plot.data[0][index];
    const said = ({ label, steps, values }) => {
      const after = Math.max(0, steps.findIndex((other) => other >= step));
      const at = after > 0 && step - steps[after - 1] < steps[after] - step ? after - 1 : after;
      const isKnown = label && step <= steps.at(-1) && step >= 2 * steps[0] - (steps[1] ?? steps[0]) && values[at] > BOTTOM && values[at] < TOP;
      return isKnown && `${label}: ${number(values[at])}${steps[at] === step ? "" : ` (step ${whole(steps[at])})`}`;
    };
    const spoiled = shown.broken.filter((each) => each.step <= step).map(({ name }) => `${name ? `${name}: ` : ""}not finite`);
    return [`step ${whole(step)}`, ...shown.lines.map(said).filter(Boolean), ...spoiled];
  };
  plot.over.addEventListener("mousemove", (event) => {
    const point = nearest(event);
    plot.over.style.cursor = point ? "pointer" : "";
    tip(event, point?.lines() ?? (plot.data[0].length ? readout(plot.posToIdx(event.offsetX)) : null));
  });
  plot.over.addEventListener("mouseleave", () => tip());
  plot.over.addEventListener("click", (event) => nearest(event)?.choose());
  plot.over.addEventListener("dblclick", () => shown.zooms && go({ from: null, to: null }));
}
