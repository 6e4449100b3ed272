// The two charts: outcomes over time, and series over a reply's tokens.

import { count, moment, svg } from "./dom.js";

const LEFT = 38, RIGHT = 10, TOP = 8, BOTTOM = 18; // pixels
const COLOURS = 6;
const FEWEST_BARS = 30;

export const colour = (index) => `basin${index % COLOURS}`;

function frame(label, width, height, [from, to], yTicks, draw) {
  const x = (share) => LEFT + (width - LEFT - RIGHT) * share, y = (share) => TOP + (height - TOP - BOTTOM) * (1 - share);
  return svg("svg", { width, height, role: "img", "aria-label": label },
    yTicks.map(([share, text]) => [
      svg("line", { class: "rule", x1: x(0), x2: x(1), y1: y(share), y2: y(share) }),
      svg("text", { x: LEFT - 6, y: y(share) + 4, "text-anchor": "end" }, text),
    ]),
    svg("text", { x: x(0), y: height - 4 }, from),
    svg("text", { x: x(1), y: height - 4, "text-anchor": "end" }, to),
    draw(x, y));
}

// `bars` are [time, outcome, count]. They stack in the order of `outcomes`, from the bottom.
export function timeline(bars, step, outcomes, width) {
  const stacks = Map.groupBy(bars, ([time]) => time), times = [...stacks.keys()];
  const end = Math.max(...times) + step, start = Math.min(...times, end - FEWEST_BARS * step);
  const most = Math.max(...stacks.values().map((own) => own.reduce((sum, bar) => sum + bar[2], 0)));
  const top = most.toLocaleString([], { notation: "compact" }), order = Object.keys(outcomes);
  return frame("Outcomes over time", width, 68, [moment(start), moment(end)], [[0, "0"], [1, top]], (x, y) =>
    [...stacks.values()].map((own) => {
      let below = 0;
      return own.toSorted((a, b) => order.indexOf(a[1]) - order.indexOf(b[1])).map(([time, outcome, replies]) => {
        const left = x((time - start) / (end - start)), place = { y: y((below += replies) / most), height: y(0) - y(replies / most) };
        return svg("rect", { class: outcome, x: left, width: Math.max(x(step / (end - start)) - LEFT - 1, 1), ...place },
          svg("title", {}, `${moment(time)}: ${count(replies)} ${outcomes[outcome]}`));
      });
    }));
}

// Each of `series` has a value from 0 to 1 for each token. `tips` are positions.
export function trace(label, series, yTicks, tips, width, height) {
  const last = Math.max(1, ...series.map((values) => values.length - 1));
  return frame(label, width, height, ["token 0", String(last)], yTicks, (x, y) => [
    tips.map((at) => svg("line", { class: "tip", x1: x(at / last), x2: x(at / last), y1: y(1), y2: y(0) })),
    series.map((values, index) => svg("polyline", { class: colour(index), points: values.map((value, at) => `${x(at / last)},${y(value)}`).join(" ") })),
  ]);
}
