// The totals and the list of replies.

import { count, empty, html, moment, note } from "./dom.js";

export const OUTCOMES = { bad: "delivered bad", blocked: "blocked", rewritten: "rewritten", steered: "steered", untouched: "untouched" };
export const LABELS = { good: "right", bad: "wrong" };

export const link = (id) => `#reply=${encodeURIComponent(id)}`;

export const tag = (outcome) => html("span", { class: `tag ${outcome}` }, OUTCOMES[outcome]);

export const sum = (totals) => Object.values(totals).reduce((a, b) => a + b);

export function totals(counts, chosen, choose) {
  return Object.entries(OUTCOMES).map(([name, words]) =>
    html("button", { type: "button", id: `total-${name}`, class: name, "aria-pressed": name === chosen, click: () => choose(name === chosen ? "" : name) },
      html("b", {}, count(counts[name])), words,
      html("small", {}, `${((100 * counts[name]) / (sum(counts) || 1)).toFixed(1)}%`)));
}

export const item = (reply, chosen, place) =>
  html("a", { class: "item", id: `${place}-${reply.id}`, href: link(reply.id), "aria-current": reply.id === chosen },
    html("div", { class: "row" }, tag(reply.outcome),
      html("small", {}, [...reply.basins, `delivered risk ${reply.delivered.toFixed(2)}`, reply.label && `marked ${LABELS[reply.label]}`].filter(Boolean).join(" · ")),
      html("time", { class: "note" }, moment(reply.time))),
    reply.excerpt && html("p", { class: "text" }, reply.withdrawn ? html("del", {}, reply.excerpt) : reply.excerpt));

export function list({ replies, page_size, cut }, total, page, chosen, turn, nothing) {
  if (!replies.length && !page) return [empty(nothing)];
  const first = page * page_size, button = (text, by, off) => html("button", { type: "button", disabled: off ? "" : undefined, click: () => turn(by) }, text);
  return [
    replies.map((reply) => item(reply, chosen, "row")),
    html("div", { class: "row pages" }, button("Previous", -1, !page),
      note(`${count(first + 1)} to ${count(first + replies.length)} of ${cut ? "the latest " : ""}${count(total)}`),
      button("Next", 1, first + page_size >= total)),
  ];
}
