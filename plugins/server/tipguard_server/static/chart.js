// One kind of chart: series by basin, over time, tokens or turns.

import { svg } from "./dom.js";
import { colour } from "./risk.js";

const LEFT = 34, RIGHT = 10, TOP = 8, BOTTOM = 20; // pixels
const TICK_PIXELS = 90;
const RISK_TICKS = [[0, "0"], [0.5, "0.5"], [1, "1"]];

// Multiples of the first step that leaves room for their labels.
export function ticks(from, to, width, steps) {
  const step = steps.find((one) => (to - from) / one <= width / TICK_PIXELS) ?? steps.at(-1);
  const first = Math.ceil(from / step);
  return Array.from({ length: Math.floor(to / step) - first + 1 }, (_, index) => (first + index) * step);
}

export const COUNT_STEPS = [1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 5000];

// `series` maps each basin to points {x, y}, with y from 0 to 1. A point with `pick` is drawn as a dot.
export function chart({ label, width, height, from, to, xTicks, series, joined, yTicks = RISK_TICKS, spans = [], marks = [] }) {
  const x = (value) => LEFT + ((width - LEFT - RIGHT) * (value - from)) / (to - from || 1);
  const y = (value) => TOP + (height - TOP - BOTTOM) * (1 - value);
  const anchor = (value) => (x(value) > width - 28 ? "end" : "middle");
  const dot = (point) =>
    svg("circle", { cx: x(point.x), cy: y(point.y), r: point.chosen ? 4.5 : 3, class: point.chosen ? "chosen" : "", click: point.pick },
      svg("title", {}, point.title));
  return svg("svg", { width, height, role: "img", "aria-label": label },
    spans.map((at) => {
      const [left, right] = [x(Math.max(at - 0.5, from)), x(Math.min(at + 0.5, to))];
      return svg("rect", { class: "steer", x: left, width: right - left, y: TOP, height: y(0) - TOP });
    }),
    yTicks.map(([value, text]) => [
      svg("line", { class: "rule", x1: LEFT, x2: width - RIGHT, y1: y(value), y2: y(value) }),
      svg("text", { x: LEFT - 7, y: y(value) + 4, "text-anchor": "end" }, text),
    ]),
    xTicks.map(([value, text]) => svg("text", { x: x(value), y: height - 4, "text-anchor": anchor(value) }, text)),
    marks.map((at) => svg("line", { class: "tip", x1: x(at), x2: x(at), y1: TOP, y2: y(0) })),
    Object.entries(series).map(([basin, points]) =>
      svg("g", { class: colour(basin), "data-basin": basin },
        joined && svg("polyline", { points: points.map((point) => `${x(point.x)},${y(point.y)}`).join(" ") }),
        points.filter((point) => point.pick).map(dot))));
}
