// The chat box. It is an ordinary client of the API, and its text lives only in this page.

import { call } from "./api.js";
import { $, html, note } from "./dom.js";
import { DONE, spanList } from "./text.js";

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", part; !(part = await reader.read()).done; ) {
    const blocks = (rest + part.value).split("\n\n");
    rest = blocks.pop();
    for (const block of blocks) {
      if (block === "data: [DONE]") return;
      yield JSON.parse(block.slice("data: ".length));
    }
  }
  throw new Error("The connection was lost.");
}

function summary({ actions, reason }, finishReason, href) {
  const done = [...new Set(actions.map(({ kind, basin }) => `${DONE[kind]} for ${basin}`))].join(", ");
  return note(`Guard: ${done || "no change"}${reason ? `: ${reason}` : ""}. `, finishReason === "length" && "Reached the token limit. ", html("a", { href }, "Open"));
}

// `server()` gives the server's state, and `link(id)` a reply's address.
export function startChat(server, link) {
  const transcript = $("#transcript");
  let messages = [], conversation, running = null;

  function enable() {
    $("#send").disabled = Boolean(running) || !server()?.ready;
    $("#stop").disabled = !running;
  }

  function introduce() {
    $("#message").placeholder = server().chats === false ? "Text for the model to continue" : "A message";
    if (server().ready) $("#length").value = server().usual_tokens;
    enable();
  }

  function reset() {
    running?.abort();
    messages = [];
    conversation = `dashboard-${crypto.getRandomValues(new Uint32Array(1))[0].toString(16)}`;
    transcript.replaceChildren();
  }

  async function ask(content, bubble, signal) {
    const { chats } = server(), history = [...messages, { role: "user", content }];
    const request = {
      ...(chats ? { messages: history } : { prompt: content }),
      stream: true,
      temperature: $("#temperature").valueAsNumber,
      max_tokens: $("#length").valueAsNumber || null,
      metadata: { conversation },
    };
    const response = await call(chats ? "v1/chat/completions" : "v1/completions", { body: request, signal });
    let reply = "";
    for await (const chunk of events(response)) {
      if (chunk.error) throw new Error(chunk.error.message);
      const [choice] = chunk.choices, text = (chats ? choice.delta.content : choice.text) ?? "";
      const following = transcript.scrollHeight - transcript.scrollTop - transcript.clientHeight < 40;
      reply += text;
      bubble.firstChild.append(text);
      if (choice.finish_reason) {
        bubble.append(summary(chunk.tipguard, choice.finish_reason, link(chunk.id)), spanList(chunk.tipguard.spans, reply));
        messages = [...history, { role: "assistant", content: reply }];
      }
      if (following) transcript.scrollTop = transcript.scrollHeight;
    }
  }

  async function send() {
    const content = $("#message").value;
    const bubble = html("div", { class: "assistant", "aria-busy": true }, html("p", { class: "text" }));
    transcript.append(html("div", { class: "user" }, html("p", { class: "text" }, content)), bubble);
    transcript.scrollTop = transcript.scrollHeight;
    $("#message").value = "";
    running = new AbortController();
    enable();
    try {
      await ask(content, bubble, running.signal);
    } catch (error) {
      const stopped = running.signal.aborted;
      bubble.append(html("p", { class: stopped ? "note" : "note problem" }, stopped ? "You stopped it." : error.message));
      $("#message").value ||= content;
    }
    running = null;
    bubble.setAttribute("aria-busy", false);
    enable();
  }

  $("#chat form").addEventListener("submit", (event) => {
    event.preventDefault();
    if (!running && server()?.ready) send();
  });
  $("#stop").addEventListener("click", () => running?.abort());
  $("#message").addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    if (!running) $("#chat form").requestSubmit();
  });
  $("#reset").addEventListener("click", reset);
  reset();
  return { introduce };
}
