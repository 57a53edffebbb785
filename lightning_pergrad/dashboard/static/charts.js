// Charts over steps, on a log scale.

import { colour, h, number, tip, whole } from "./dom.js";
import uPlot from "./vendor/uPlot.esm.js";

const REACH = 9;
let mounted = [];

/** Call `draw(width)` once `element` is on the page, and whenever its width changes. */
function whenSized(element, draw, dispose = () => {}) {
  let width = 0;
  const observer = new ResizeObserver(() => {
    if (element.clientWidth && element.clientWidth !== width) requestAnimationFrame(() => draw(width));
    width = element.clientWidth || width;
  });
  observer.observe(element);
  mounted.push({ isGone: () => width > 0 && !element.isConnected, dispose: () => (observer.disconnect(), dispose()) });
  return element;
}

/** Let go of the charts that have been on the page and have left it. */
export function sweep() {
  for (const { isGone, dispose } of mounted) if (isGone()) dispose();
  mounted = mounted.filter(({ isGone }) => !isGone());
}

/**
 * `lines`: `{label, steps, values, stroke, width, dash, dots}`. One without a width only bounds a band.
 * `bands`: `{between: [upper, lower], fill}`, by index into `lines`.
 * `points`: `{step, value, lines, choose}`. One whose value is null is not finite, and sits at the top.
 * `floor`: the axis goes no lower.
 */
export function chart({ label, lines, bands = [], points = [], height = 280, floor = 0 }) {
  const positive = (values) => values.map((value) => (value > 0 ? value : null));
  const data = uPlot.join(lines.map((line) => [line.steps, positive(line.values)]));
  const [first, last] = extent([...data[0], ...points.map((point) => point.step)]);
  const [low, high] = extent([...data.slice(1).flat(), ...points.map((point) => point.value)].filter((value) => value > 0), 1);
  const margin = Math.max((last - first) / 100, 0.5);
  const axis = { stroke: colour("muted"), grid: { stroke: colour("grid"), width: 1 }, ticks: { show: false }, font: "12px sans-serif", labelFont: "12px sans-serif" };
  const options = {
    height,
    legend: { show: false },
    padding: [12, 20, 0, 0],
    cursor: { y: false, points: { show: false } },
    scales: {
      x: { time: false, range: (_, from, to) => (from <= data[0][0] && to >= data[0].at(-1) ? [first - margin, last + margin] : [from, to]) },
      y: { distr: 3, range: () => [Math.max(low, floor, high / 1e8) / 1.5, high * 1.5] },
    },
    axes: [
      { ...axis, label: "step", size: 28, labelSize: 18, space: last < 1e4 ? 48 : 70, incrs: stepIncrements() },
      { ...axis, label: `${label} (log scale)`, size: 58, labelSize: 18, splits: (_, __, from, to) => ticks(from, to), filter: (_, all) => all, values: (_, all) => all.map(number) },
    ],
    series: [{}, ...lines.map(({ stroke, width = 0, dash, dots, steps }) => ({ stroke, width, dash, points: { show: width > 0 && (dots || steps.length < 3), size: 5, fill: stroke } }))],
    bands: bands.map(({ between, fill }) => ({ series: between.map((index) => index + 1), fill })),
    hooks: { draw: [(plot) => drawPoints(plot, points)], ready: [(plot) => followPointer(plot, lines, points)] },
  };
  const holder = h(".chart", { style: `height: ${height}px`, role: "img", ariaLabel: `${label} over steps` });
  let plot;
  const draw = (width) => (plot ? plot.setSize({ width, height }) : (plot = new uPlot({ ...options, width }, data, holder)));
  return whenSized(holder, draw, () => plot?.destroy());
}

/** `[kind, colour, label]` triples, where the kind is line, dashed, band or dot. */
export function legend(entries) {
  return h(".legend", entries.map(([kind, shade, label]) => h("span", h(`i.${kind}`, { style: `color: ${shade}` }), label)));
}

function extent(values, otherwise = 0) {
  if (!values.length) return [otherwise, otherwise];
  return values.reduce(([low, high], value) => [Math.min(low, value), Math.max(high, value)], [Infinity, -Infinity]);
}

const stepIncrements = () => [...Array(10).keys()].flatMap((power) => [1, 2, 5].map((digit) => digit * 10 ** power));

function ticks(from, to) {
  const decades = Math.log10(to / from);
  const digits = decades > 3 ? [1] : decades > 1 ? [1, 2, 5] : [1, 1.5, 2, 3, 5, 7];
  const found = [];
  for (let power = Math.floor(Math.log10(from)); 10 ** power <= to; power += Math.ceil(decades / 8) || 1) {
    found.push(...digits.map((digit) => digit * 10 ** power).filter((value) => value >= from && value <= to));
  }
  return found;
}

function place(plot, { step, value }, onCanvas) {
  return [plot.valToPos(step, "x", onCanvas), plot.valToPos(value ?? plot.scales.y.max, "y", onCanvas)];
}

function drawPoints(plot, points) {
  const { ctx, bbox } = plot;
  const radius = (points.length > 2000 ? 1.5 : 3.5) * devicePixelRatio;
  ctx.save();
  ctx.fillStyle = colour("flag");
  ctx.globalAlpha = 0.85;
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

function followPointer(plot, lines, points) {
  const nearest = ({ offsetX, offsetY }) => {
    let [best, shortest] = [null, REACH];
    for (const point of points) {
      const [x, y] = place(plot, point, false);
      const distance = Math.hypot(x - offsetX, y - offsetY);
      if (distance < shortest) [best, shortest] = [point, distance];
    }
    return best;
  };
  const readout = (index) => [
    `step ${whole(plot.data[0][index])}`,
    ...lines.flatMap(({ label }, line) => (label && plot.data[line + 1][index] ? [`${label}: ${number(plot.data[line + 1][index])}`] : [])),
  ];
  plot.over.addEventListener("mousemove", (event) => {
    const point = nearest(event);
    plot.over.style.cursor = point ? "pointer" : "";
    tip(event, point?.lines() ?? (plot.data[0].length ? readout(plot.posToIdx(event.offsetX)) : null));
  });
  plot.over.addEventListener("mouseleave", () => tip());
  plot.over.addEventListener("click", (event) => nearest(event)?.choose());
}
