// One reply: what was said, what the guard did, and why.

import { colour, trace } from "./chart.js";
import { html, moment, note } from "./dom.js";
import { LABELS, item, link, tag } from "./list.js";
import { DONE, marked, spanList } from "./text.js";

const FARTHEST = 1000; // tokens: a larger n* is drawn at the top
const RECENT = 2; // messages that are shown unfolded

const heading = (text) => html("h3", {}, text);

const bubble = ({ role, content }) =>
  html("div", { class: ["user", "assistant", "system"].includes(role) ? role : "tool" },
    !["user", "assistant"].includes(role) && html("small", {}, role), html("p", { class: "text" }, content));

function highest(risks) {
  const [basin, risk] = Object.entries(risks).reduce((a, b) => (b[1] > a[1] ? b : a), ["none", 0]);
  return `${risk.toFixed(2)} (${basin})`;
}

function exchange(entry) {
  if (typeof entry.text !== "string") return note("No text was recorded. To keep it, give --record-text, or Monitor(record_text=True).");
  const messages = entry.messages ?? [{ role: "prompt", content: entry.prompt }];
  const cut = Math.max(messages.length - RECENT, messages[0].role === "system" ? 1 : 0);
  return html("div", { class: "messages" },
    cut > 0 && html("details", {}, html("summary", {}, `Earlier messages: ${cut}`), html("div", { class: "messages" }, messages.slice(0, cut).map(bubble))),
    messages.slice(cut).map(bubble),
    html("div", { class: "assistant latest" }, html("small", {}, "what the reader got"), html("p", { class: "text" }, marked(entry))));
}

function takenBack({ withdrawn = [], tokens, text }) {
  const sent = (position) => text.slice(tokens.slice(0, position).join("").length).trim();
  return withdrawn.length > 0 && [heading("Taken back"), html("ul", { class: "withdrawn" }, withdrawn.map(({ basin, reason, position, text: said }, index) =>
    html("li", {}, html("p", { class: "text" }, html("del", {}, said.trim())), note(`${basin}: ${reason}.`),
      index === withdrawn.length - 1 && note(html("b", {}, "Sent instead: "), sent(Math.min(...withdrawn.map((one) => one.position))).slice(0, 200)))))];
}

function happenings({ actions = [], events, late }) {
  const lines = [
    ...events.filter(({ kind }) => kind === "tip").map((event) => [`${event.basin}: ${event.reason}${event.taken_back ? " (taken back)" : ""}`, event]),
    ...actions.map((action) => [`${action.basin}: ${DONE[action.kind]}`, action]),
  ];
  return lines.length > 0 && [heading("What happened"), html("ul", { class: "actions" },
    Array.from(Map.groupBy(lines, ([title]) => title), ([title, group]) =>
      html("li", {}, title, html("small", {}, ` at token ${[...new Set(group.map(([, { position }]) => position))].join(", ")}`))),
    late && html("li", {}, "The reader already had the start of that sentence."))];
}

function forecast(entry, width) {
  const far = (tokens) => Math.min(Math.log1p(tokens ?? Infinity) / Math.log1p(FARTHEST), 1);
  const tips = entry.events.filter(({ kind }) => kind === "tip").map(({ position }) => position);
  return [
    heading("Risk if left alone, and n*"),
    trace("Risk at each token", Object.values(entry.risk), [[0, "0"], [0.5, "0.5"], [1, "1"]], tips, width, 90),
    trace("n* at each token", Object.values(entry.n_star).map((own) => own.map(far)), [[0, "0"], [far(30), "30"], [1, "far"]], tips, width, 70),
    html("p", { class: "legend" }, Object.keys(entry.risk).map((name, index) => html("span", { class: colour(index) }, `● ${name}`))),
  ];
}

// `mark(label)` stores a mark, and is null where none can be kept.
export function reply({ entry, outcome, turns, label }, width, mark) {
  const button = (name) =>
    html("button", { type: "button", id: `mark-${name}`, "aria-pressed": label === name, click: () => mark(label === name ? null : name) }, `Was ${LABELS[name]}`);
  return [
    html("div", { class: "row" }, tag(outcome), html("time", { class: "note" }, moment(entry.time)), html("a", { class: "note", href: link(entry.id) }, entry.id)),
    note(html("b", {}, `Risk as delivered ${highest(entry.delivered ?? entry.overall)}.`), ` If left alone, up to ${highest(entry.peak)}.`),
    exchange(entry),
    spanList(entry.spans ?? [], entry.text ?? undefined),
    takenBack(entry),
    mark ? html("p", { class: "row marks" }, html("small", {}, "What the model wrote:"), Object.keys(LABELS).map(button)) : note("To mark replies, start the server with --log."),
    happenings(entry),
    forecast(entry, width),
    note(`${entry.model} · ${entry.length} tokens · the guard took ${(1000 * entry.guard_seconds).toFixed(0)} ms`),
    turns.length > 1 && [heading(`Its conversation, ${entry.conversation}`), html("div", { id: "conversation" }, turns.map((turn) => item(turn, entry.id, "turn")))],
  ];
}
