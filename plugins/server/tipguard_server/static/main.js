// Polls the server for new replies, and keeps the panels up to date.

import { startChat } from "./chat.js";
import { $, address } from "./dom.js";
import { scale, tokenLegend } from "./risk.js";
import * as views from "./views.js";

const POLL_MS = 1000;
const IDLE_REDRAW_MS = 10e3; // the time axis moves on even when no reply comes

let server = null, replies = [], picked = null, entry = null, drawn = 0, traced;

async function get(path) {
  const response = await fetch(address(path));
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response.json();
}

function show(panel, view) {
  const body = $(`#${panel} .body`);
  body.replaceChildren(...view(body.clientWidth).flat().filter(Boolean));
}

function draw() {
  if (!server) return;
  const since = server.now - 1000 * Number($("#window").value);
  const shown = replies.filter((reply) => Date.parse(reply.time) >= since);
  const chosen = replies.find((reply) => reply.id === picked) ?? views.worstFirst(shown)[0];
  const selection = { chosen: chosen?.id, pick }, focused = document.activeElement.id;
  $("#totals").replaceChildren(...views.totals(shown));
  show("timeline", (width) => views.timeline(shown, since, server.now, width, selection));
  show("replies", () => views.table(shown, selection));
  show("conversation", (width) => views.conversation(replies, chosen?.conversation, width, selection));
  document.getElementById(focused)?.focus({ preventScroll: true });
  drawn = Date.now();
  if (traced !== (chosen?.id ?? null)) loadTrace(chosen?.id ?? null);
}

const drawTrace = () => show("trace", (width) => views.trace(entry, width));

async function loadTrace(id) {
  traced = id;
  const loaded = id && (await get(`dashboard/replies/${id}`).catch(() => null));
  if (traced !== id) return;
  if (id && !loaded) traced = undefined; // try again at the next redraw
  entry = loaded;
  drawTrace();
}

function pick(id) {
  picked = id;
  draw();
}

function introduce() {
  Object.assign(scale, { basins: server.basins ?? [], bands: server.bands });
  $("#model").textContent = server.model;
  $("#mode").textContent = server.mode === "watch" ? "watch mode: replies are not changed" : "steer mode";
  $("#mode").hidden = false;
  $("#key").replaceChildren(...tokenLegend());
  $("#send").disabled = !server.ready;
  $("#message").placeholder = server.chats === false ? "Text for the model to continue" : "A message";
  if (server.ready) $("#length").value = server.usual_tokens;
}

function setStatus(text, down) {
  if ($("#status").textContent !== text) $("#status").textContent = text;
  $("#status").classList.toggle("down", down);
}

async function refresh() {
  let state = await get(`dashboard/state?after=${replies.at(-1)?.number ?? 0}`);
  if (server && state.run !== server.run) {
    state = await get("dashboard/state");
    replies = [];
  }
  const changed = state.run !== server?.run || state.ready !== server.ready;
  server = state;
  replies = [...replies, ...state.replies].slice(-state.kept);
  if (changed) introduce();
  if (changed || state.replies.length || Date.now() - drawn > IDLE_REDRAW_MS) draw();
  const load = state.requests ? `${state.requests} running or queued` : "idle";
  setStatus(state.ready ? `Live, ${load}` : "Loading and calibrating the model…", !state.ready);
}

async function poll() {
  await refresh().catch((error) => setStatus(`No answer from the server: ${error.message}`, true));
  setTimeout(poll, POLL_MS);
}

$("#window").addEventListener("change", draw);
addEventListener("resize", () => {
  draw();
  drawTrace();
});
startChat(() => server, (id) => (picked = id));
poll();
