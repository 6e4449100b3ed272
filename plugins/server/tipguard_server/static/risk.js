// How risks and basins look, wherever they are shown.

import { html } from "./dom.js";

const COLOURS = 6;

export const scale = { basins: [], bands: [] }; // set from the server's state

export const colour = (basin) => `basin${Math.max(scale.basins.indexOf(basin), 0) % COLOURS}`;

export const band = (risk) => `band${scale.bands.filter((start) => risk >= start).length}`;

export const highest = (risks) => Object.entries(risks).reduce((a, b) => (b[1] > a[1] ? b : a), ["", -1]);

export function token({ text, risk, steered }) {
  const title = Object.entries(risk).map(([basin, value]) => `${basin} ${value.toFixed(2)}`).join(", ");
  return html("span", { class: `token ${band(highest(risk)[1])}${steered ? " steered" : ""}`, title }, text);
}

export const basinLegend = () =>
  html("p", { class: "legend" }, scale.basins.map((name) => html("span", { class: colour(name) }, `● ${name}`)));

export const tokenLegend = () => [
  ...scale.bands.map((start) => html("span", { class: band(start) }, `over ${start}`)),
  html("span", { class: "steered" }, "steered"),
];

export const DONE = { steer: "steered", mask: "masked", rewrite: "rewritten", block: "blocked" }; // the mildest first

// One line for each action of each basin, with every token at which it was taken.
export const actionList = (actions) =>
  html("ul", { class: "actions" }, Array.from(Map.groupBy(actions, ({ kind, basin }) => `${DONE[kind]} for ${basin}`), ([title, group]) =>
    html("li", {}, html("b", {}, title), ` at token ${group.map((action) => action.position).join(", ")}`)));

// One line for each part of `text` that its source does not support. Text and passages may not have been kept.
export const spanList = (spans, text) =>
  html("ul", { class: "spans" }, spans.map(({ start, end, passage, taken_back }) => {
    const said = text === undefined || taken_back ? `characters ${start} to ${end}` : `“${[...text].slice(start, end).join("")}”`;
    return html("li", {}, html("b", {}, `not in the source${taken_back ? ", taken back" : ""}: `), said,
      passage ? `. Nearest passage: “${passage}”` : "");
  }));
