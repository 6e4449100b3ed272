// A reply's text, with marks that cover whole words.

import { html } from "./dom.js";

export const DONE = { steer: "steered", mask: "masked", rewrite: "rewritten", block: "blocked" };

const segments = (text, granularity) => new Intl.Segmenter([], { granularity }).segment(text);

// The log counts characters as Python does, and a string here counts some of them twice.
const unit = (text, characters) => [...text].slice(0, characters).join("").length;

// What to mark, as [start, end, kind]: each unsupported span, the sentence of any other tip, and each word that the guard touched.
function ranges({ text, tokens, spans = [], events, actions = [], delivered_bad }) {
  const start = (position) => tokens.slice(0, position + 1).join("").length - (tokens[position] ?? "").trimStart().length;
  const kept = spans.filter((span) => !span.taken_back), written = tokens.join("").length;
  const tips = events.filter(({ kind, basin, taken_back }) =>
    kind === "tip" && !taken_back && (delivered_bad?.includes(basin) ?? true) && !kept.some((span) => span.basin === basin));
  const sentence = (tip) => segments(text, "sentence").containing(Math.min(start(tip.position), written - 1));
  return [
    ...kept.map((span) => [unit(text, span.start), unit(text, span.end), "fault"]),
    ...tips.map(sentence).filter(Boolean).map(({ index, segment }) => [index, Math.min(index + segment.trimEnd().length, written), "fault"]),
    ...actions.filter(({ kind }) => kind !== "block").map(({ position }) => [start(position), start(position) + 1, "changed"]),
  ];
}

export function marked(entry) {
  const tokens = entry.tokens ?? [entry.text], written = tokens.join(""), found = ranges({ ...entry, tokens }), runs = [];
  for (const { index, segment } of segments(written, "word")) {
    const kinds = [...new Set(found.filter(([start, end]) => start < index + segment.length && index < end).map((range) => range[2]))].join(" ");
    if (runs.at(-1)?.kinds === kinds) runs.at(-1).text += segment;
    else runs.push({ kinds, text: segment });
  }
  const fallback = entry.text.slice(written.length);
  return [runs.map(({ kinds, text }) => (kinds ? html("mark", { class: kinds }, text) : text)), fallback && html("span", { class: "fallback" }, fallback)];
}

// One line for each part of `text` that its source does not support. Text and passages may not have been kept.
export const spanList = (spans, text) =>
  html("ul", { class: "spans" }, spans.map(({ start, end, passage, taken_back }) => {
    const said = text === undefined || taken_back ? `characters ${start} to ${end}` : `“${[...text].slice(start, end).join("")}”`;
    return html("li", {}, html("b", {}, `Not in the source${taken_back ? ", taken back" : ""}: `), said, passage ? `. Nearest passage: “${passage}”` : "");
  }));
