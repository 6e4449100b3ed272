// The panels. Each takes values, and returns the nodes that show them.

import { COUNT_STEPS, chart, ticks } from "./chart.js";
import { clock, empty, html, note } from "./dom.js";
import { DONE, actionList, band, basinLegend, highest, scale, spanList, token } from "./risk.js";

const ROWS = 100;
const FARTHEST = 1000; // tokens: a larger n* is drawn at the top
const TIME_STEPS = [5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 10800, 21600, 86400, 604800].map((s) => s * 1000);
const DAY = 86400e3;

const mapValues = (object, change) => Object.fromEntries(Object.entries(object).map(([key, value]) => [key, change(value)]));

const tipped = (reply) => reply.tipped.length > 0 || reply.stopped_by !== null;

// Blocked, then tipped, then by peak risk; the newest first among equals.
const severity = (reply) => 2 * (reply.stopped_by !== null) + 2 * tipped(reply) + highest(reply.peak)[1];
export const worstFirst = (replies) => replies.toSorted((a, b) => severity(b) - severity(a) || b.number - a.number);

function outcome(reply) {
  if (reply.stopped_by !== null) return html("span", { class: "tag bad" }, DONE.block);
  if (tipped(reply)) return html("span", { class: "tag bad" }, "tipped");
  const gravest = Object.keys(DONE).findLast((kind) => reply.actions.includes(kind));
  return html("span", { class: gravest ? "tag" : "tag plain" }, DONE[gravest] ?? "untouched");
}

function peaks(replies, position, { chosen, pick }) {
  const points = (basin) =>
    replies.map((reply, index) => ({
      x: position(reply, index),
      y: reply.peak[basin] ?? 0,
      title: `${clock(reply.time)}: ${basin} ${(reply.peak[basin] ?? 0).toFixed(2)}`,
      chosen: reply.id === chosen,
      pick: () => pick(reply.id),
    }));
  return Object.fromEntries(scale.basins.map((basin) => [basin, points(basin)]));
}

export function totals(replies) {
  const tile = (name, count, isShare = true) =>
    html("div", {}, html("dt", {}, name),
      html("dd", {}, count, " ", isShare && count > 0 && html("small", {}, `${((100 * count) / replies.length).toFixed(1)}%`)));
  const count = (test) => replies.filter(test).length;
  return [
    tile("Replies shown", replies.length, false),
    tile("Risk over 0.5", count((reply) => highest(reply.peak)[1] > 0.5)),
    tile("Steered", count((reply) => reply.actions.includes("steer"))),
    tile("Tipped", count(tipped)),
    tile("Blocked", count((reply) => reply.stopped_by !== null)),
  ];
}

export function timeline(replies, since, now, width, selection) {
  if (!replies.length) return [empty("No replies in this period. Send one from the chat box, or through the API.")];
  const from = Number.isFinite(since) ? since : Math.min(Date.parse(replies[0].time), now - 30e3);
  const label = now - from > 3 * DAY ? (time) => new Date(time).toLocaleDateString() : clock;
  const xTicks = ticks(from, now, width, TIME_STEPS).map((time) => [time, label(time)]);
  const series = peaks(replies, (reply) => Date.parse(reply.time), selection);
  return [chart({ label: "Peak risk over time", width, height: 150, from, to: now, xTicks, series, joined: true }), basinLegend()];
}

export function table(replies, { chosen, pick }) {
  if (!replies.length) return [empty("No replies yet.")];
  const row = (reply) => {
    const [riskiest, risk] = highest(reply.peak);
    const basin = reply.stopped_by ?? reply.tipped[0] ?? riskiest;
    const shown = Math.max(reply.peak[basin] ?? risk, 0);
    return html("tr", { class: reply.id === chosen ? "chosen" : "", "data-id": reply.id, click: () => pick(reply.id) },
      html("td", {}, html("button", { type: "button", id: `row-${reply.number}` }, clock(reply.time))),
      html("td", {}, html("span", { class: band(shown) }, shown.toFixed(2)), " ", basin),
      html("td", {}, outcome(reply)),
      html("td", {}, reply.length));
  };
  const head = ["Time", "Peak risk", "Outcome", "Tokens"].map((name) => html("th", {}, name));
  return [
    html("table", {}, html("thead", {}, html("tr", {}, head)), html("tbody", {}, worstFirst(replies).slice(0, ROWS).map(row))),
    replies.length > ROWS && note(`The worst ${ROWS} of ${replies.length}.`),
  ];
}

function recordedText(entry) {
  if (!("text" in entry)) return note("No text is recorded. Start the server with --record-text to see it here.");
  const at = (text, index) => ({
    text,
    risk: mapValues(entry.risk, (series) => series[index] ?? 0),
    steered: Object.values(entry.steered).some((positions) => positions.includes(index)),
  });
  return [
    html("details", {}, html("summary", { class: "note" }, "Prompt"), html("p", { class: "text" }, entry.prompt)),
    html("p", { class: "text" }, entry.tokens?.map((text, index) => token(at(text, index))) ?? entry.text),
  ];
}

// One line for each thing that happened, with every token at which it did.
function eventList(events) {
  const title = (event) => `${event.basin} ${event.kind}${event.taken_back ? ", taken back," : ""}`;
  const groups = Map.groupBy(events, (event) => title(event) + event.reason).values();
  return html("ul", {}, Array.from(groups, (group) =>
    html("li", {}, html("b", {}, `${title(group[0])} at ${group.map((event) => event.position).join(", ")}: `), group[0].reason)));
}

export function trace(entry, width) {
  if (!entry) return [empty("Choose a reply to see its trace.")];
  const to = Math.max(entry.length - 1, 1);
  const lines = (values, height) => mapValues(values, (series) => series.map((value, x) => ({ x, y: height(value) })));
  const logScale = (n) => Math.min(Math.log1p(n ?? Infinity) / Math.log1p(FARTHEST), 1);
  const shared = {
    width, from: 0, to, joined: true,
    xTicks: ticks(0, to, width, COUNT_STEPS).map((at) => [at, String(at)]),
    spans: [...new Set(Object.values(entry.steered).flat())],
    marks: entry.events.filter((event) => event.kind === "tip").map((event) => event.position),
  };
  const nStarTicks = [[0, "0"], [logScale(30), "30"], [1, "far"]];
  return [
    note(entry.id, html("br", {}), `${entry.length} tokens · guard ${(1000 * entry.guard_seconds).toFixed(0)} ms`,
      entry.rewinds > 0 && ` · rewinds: ${entry.rewinds}`,
      entry.stopped_by !== null && ` · blocked for ${entry.stopped_by}${entry.late ? ", late" : ""}`),
    note("Risk. Shaded where the guard steered, dashed at a tip."),
    chart({ ...shared, label: "Risk at each token", height: 125, series: lines(entry.risk, (risk) => risk) }),
    note("n*, the tokens left until a tip"),
    chart({ ...shared, label: "n* at each token", height: 80, yTicks: nStarTicks, series: lines(entry.n_star, logScale) }),
    basinLegend(),
    actionList(entry.actions),
    spanList(entry.spans, entry.text),
    eventList(entry.events.filter((event) => event.kind !== "intervention")),
    recordedText(entry),
  ];
}

export function conversation(replies, name, width, selection) {
  if (name === undefined) return [empty("Choose a reply to see its conversation.")];
  if (name === null) return [empty("This reply belongs to no conversation.")];
  const turns = replies.filter((reply) => reply.conversation === name);
  const xTicks = ticks(1, turns.length, 1.5 * width, COUNT_STEPS).map((turn) => [turn, `turn ${turn}`]);
  const series = peaks(turns, (_, index) => index + 1, selection);
  return [
    note(name),
    chart({ label: "Peak risk at each turn", width, height: 115, from: 0.7, to: turns.length + 0.3, xTicks, series, joined: true }),
  ];
}
