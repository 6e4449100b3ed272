// Polls the server, and keeps the panels up to date. The address holds the chosen reply.

import { call, get } from "./api.js";
import { timeline } from "./chart.js";
import { startChat } from "./chat.js";
import { $, count, empty, html } from "./dom.js";
import { OUTCOMES, link, list, sum, totals } from "./list.js";
import { reply } from "./reply.js";

const POLL_MS = 1000, TYPING_MS = 200, QUERY_MS = 30e3;
const filter = $("#filter"), fields = filter.elements;

let server = null, overview = null, opened = null, page = 0, asked = 0, shownVersion, typing;

const linked = () => new URLSearchParams(location.hash.slice(1)).get("reply");
const chosen = () => linked() ?? opened?.entry.id ?? overview?.replies[0]?.id;

function show(selector, view) {
  const element = $(selector), focused = document.activeElement.id;
  element.replaceChildren(...view(element.clientWidth).flat(Infinity).filter(Boolean));
  document.getElementById(focused)?.focus({ preventScroll: true });
}

function setStatus(text, down) {
  if ($("#status").textContent !== text) $("#status").textContent = text;
  $("#status").classList.toggle("down", down);
}

const complain = (error) => setStatus(error.message, true);

function query() {
  const values = Object.fromEntries([...new FormData(filter)].filter(([, value]) => value));
  const midnight = (date, days) => Math.max(0, new Date(`${date}T00:00`).setHours(24 * days));
  if (values.since) values.since = midnight(values.since, 0);
  if (values.until) values.until = midnight(values.until, 1);
  return values;
}

function drawList() {
  if (!overview) return;
  const { outcome, order, ...narrowing } = query(), total = outcome ? overview.totals[outcome] : sum(overview.totals);
  const nothing = outcome || Object.keys(narrowing).length ? "No reply matches." : "No replies yet.";
  show("#totals", () => totals(overview.totals, outcome, (name) => refilter((fields.outcome.value = name))));
  show("#timeline .body", (width) => [overview.bars.length ? timeline(overview.bars, overview.step, OUTCOMES, width) : empty(nothing)]);
  show("#replies .body", () => list(overview, total, page, chosen(), turn, nothing));
}

async function loadList() {
  const mine = ++asked, found = await get("dashboard/replies", { ...query(), page }, { signal: AbortSignal.timeout(QUERY_MS) });
  if (mine !== asked) return;
  overview = found;
  const known = Array.from(fields.basin.options, (option) => option.value);
  fields.basin.append(...found.basins.filter((name) => !known.includes(name)).map((name) => new Option(name)));
  drawList();
  if (!opened) await loadReply();
}

function turn(by) {
  page += by;
  loadList().then(() => $("#replies").scrollTo(0, 0), complain);
}

function refilter() {
  page = 0;
  if (!linked()) opened = null;
  turn(0);
}

const drawReply = () => opened && show("#reply .body", (width) => reply(opened, width, server.logs.length ? mark : null));

async function loadReply() {
  const id = chosen();
  try {
    if (id === undefined) throw new Error("Choose a reply to read it.");
    const found = await get("dashboard/reply", { id });
    if (id !== chosen()) return;
    opened = found;
    drawReply();
  } catch (error) {
    opened = null;
    show("#reply .body", () => [empty(error.message)]);
  }
}

async function mark(label) {
  try {
    await call("dashboard/marks", { body: { id: opened.entry.id, label } });
    await loadReply();
  } catch (error) {
    $("#reply .marks").append(html("span", { class: "note problem" }, `Not stored: ${error.message}`));
  }
}

function introduce() {
  $("#model").textContent = server.model ?? server.logs.join(", ");
  $("#mode").hidden = server.mode !== "watch";
  $("#export").hidden = !server.logs.length;
  $("#chat").hidden = !server.model;
  chat.introduce();
}

function status() {
  if (server.unread) return `Reading the log: ${count(Math.ceil(server.unread / 1e6))} MB to go`;
  if (server.ready === false) return "Loading and calibrating the model…";
  const skipped = server.skipped ? `. Lines that are no entry: ${count(server.skipped)}` : "";
  return `Live${server.requests ? `, ${server.requests} running or queued` : ""}${skipped}`;
}

async function refresh() {
  const state = await get("dashboard/state"), changed = state.run !== server?.run || state.ready !== server.ready;
  server = state;
  if (changed) introduce();
  setStatus(status(), server.ready === false);
  if (shownVersion !== state.run + state.version) {
    await loadList();
    shownVersion = state.run + state.version;
  }
}

async function poll() {
  await refresh().catch(complain);
  setTimeout(poll, POLL_MS);
}

const chat = startChat(() => server, link);
fields.outcome.append(...Object.entries(OUTCOMES).map(([name, words]) => new Option(words[0].toUpperCase() + words.slice(1), name)));
filter.addEventListener("submit", (event) => event.preventDefault());
filter.addEventListener("input", () => {
  clearTimeout(typing);
  typing = setTimeout(refilter, TYPING_MS);
});
addEventListener("hashchange", async () => {
  drawList();
  await loadReply();
  $("#reply").scrollTo(0, 0);
  $("#reply").scrollIntoView({ block: "nearest" });
});
addEventListener("resize", () => {
  drawList();
  drawReply();
});
poll();
