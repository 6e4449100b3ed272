// The chat box. It is an ordinary client of the API, and its text lives only in this page.

import { $, address, html, note } from "./dom.js";
import { actionList, highest, spanList, token } from "./risk.js";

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

// The released text is what counts. Tokens colour as much of it as they spell; a fallback has none.
function coloured(text, tokens) {
  const nodes = [];
  for (const one of tokens) {
    if (!text.startsWith(one.text)) break;
    nodes.push(token(one));
    text = text.slice(one.text.length);
  }
  return [...nodes, text];
}

function summary(finishReason, verdict) {
  const [basin, risk] = highest(verdict.peak_risk);
  const ending = { content_filter: `Blocked by the guard: ${verdict.reason}. `, length: "Reached the token limit. " };
  return note(ending[finishReason], `Peak risk ${risk.toFixed(2)} (${basin}).`);
}

// `server()` gives the server's state, and `finished(id)` is told of each whole reply.
export function startChat(server, finished) {
  const transcript = $("#transcript");
  let messages = [], conversation, running = null;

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
    const response = await fetch(address(chats ? "v1/chat/completions" : "v1/completions"), {
      method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(request), signal,
    });
    if (!response.ok) throw new Error((await response.json()).error.message);
    let reply = "";
    for await (const chunk of events(response)) {
      if (chunk.error) throw new Error(chunk.error.message);
      const [choice] = chunk.choices, text = (chats ? choice.delta.content : choice.text) ?? "";
      const following = transcript.scrollHeight - transcript.scrollTop - transcript.clientHeight < 40;
      reply += text;
      bubble.firstChild.append(...coloured(text, chunk.tipguard?.tokens ?? []));
      if (choice.finish_reason) {
        bubble.append(summary(choice.finish_reason, chunk.tipguard), actionList(chunk.tipguard.actions), spanList(chunk.tipguard.spans, reply));
        messages = [...history, { role: "assistant", content: reply }];
        finished(chunk.id);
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
    $("#send").textContent = "Stop";
    running = new AbortController();
    try {
      await ask(content, bubble, running.signal);
    } catch (error) {
      const stopped = running.signal.aborted;
      bubble.append(html("p", { class: stopped ? "note" : "note problem" }, stopped ? "You stopped it." : error.message));
      if (!stopped) $("#message").value ||= content;
    }
    running = null;
    bubble.setAttribute("aria-busy", false);
    $("#send").textContent = "Send";
  }

  $("#chat form").addEventListener("submit", (event) => {
    event.preventDefault();
    if (!running && server()?.ready) send();
  });
  $("#send").addEventListener("click", (event) => {
    if (!running) return;
    event.preventDefault();
    running.abort();
  });
  $("#message").addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    if (!running) $("#chat form").requestSubmit();
  });
  $("#reset").addEventListener("click", reset);
  reset();
}
