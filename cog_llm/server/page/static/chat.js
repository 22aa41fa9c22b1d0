// The conversation: sending, stopping and retrying.

import { listModels, streamChat } from "./api.js";
import { byId, element } from "./dom.js";
import { blame, requestBody, showSettings } from "./settings.js";
import { load, save } from "./store.js";
import { parts, TurnView } from "./turn.js";

const [prompt, scroller, model] = ["prompt", "scroller", "model"].map(byId);
const isTouch = matchMedia("(pointer: coarse)");
const views = [];
let running = null; // the AbortController of the reply under way

function addTurn(turn) {
  views.push(new TurnView(turn, { retry, edit }));
  byId("turns").append(views.at(-1).node);
  return views.at(-1);
}

function removeTurn() {
  const { node, turn } = views.pop();
  node.remove();
  if (!isTouch.matches) prompt.focus(); // on a phone, the keyboard would cover the reply
  return turn.prompt;
}

function remember() {
  save("turns", views.map(({ turn }) => ({ ...turn, ending: turn.ending ?? "stopped" })));
}

function history() {
  return views
    .filter(({ turn }) => parts(turn).answer.trim())
    .flatMap(({ turn }) => [
      { role: "user", content: turn.prompt },
      { role: "assistant", content: turn.content, reasoning_content: turn.reasoning || undefined },
    ]);
}

function retry() {
  ask(removeTurn());
}

function edit() {
  write([removeTurn(), prompt.value].filter(Boolean).join("\n\n"));
  prompt.focus();
  remember();
}

async function ask(text) {
  const body = requestBody(model.value, [...history(), { role: "user", content: text }]);
  const turn = { prompt: text, content: "", reasoning: "" };
  const view = addTurn(turn);
  const { signal } = setRunning(new AbortController());
  scroller.scrollTop = scroller.scrollHeight;
  let frame = 0;
  try {
    turn.ending = await receive(turn, streamChat(body, signal), () => {
      frame ||= requestAnimationFrame(() => {
        frame = 0;
        following(() => view.draw());
      });
    });
  } catch (error) {
    Object.assign(turn, signal.aborted ? { ending: "stopped" } : { ending: "error", error: error.message });
    blame(error.param);
  }
  setRunning(null);
  following(() => view.draw());
  byId("announcer").textContent = turn.error ?? parts(turn).answer;
  remember();
  if (!model.value && turn.content) connect(); // the key was given late
}

// Fills the turn in, and returns why the reply ended.
async function receive(turn, chunks, onChange) {
  const sent = performance.now();
  let first, ending;
  for await (const { choices: [choice], usage } of chunks) {
    const now = performance.now();
    turn.content += choice?.delta.content ?? "";
    turn.reasoning += choice?.delta.reasoning_content ?? "";
    turn.tokens = usage.completion_tokens;
    first ??= { time: now, tokens: turn.tokens };
    turn.wait = (first.time - sent) / 1000;
    // The rate leaves out the wait for the first token, unless the rest came along with it.
    const since = now - first.time > 50 && turn.tokens > first.tokens ? first : { time: sent, tokens: 0 };
    turn.rate = ((turn.tokens - since.tokens) * 1000) / Math.max(now - since.time, 1);
    ending ??= choice?.finish_reason;
    onChange();
  }
  return ending ?? "stop";
}

function setRunning(controller) {
  const hadFocus = document.activeElement.matches("#send, #stop");
  byId("send").hidden = Boolean(controller);
  byId("stop").hidden = !controller;
  if (hadFocus && !isTouch.matches) prompt.focus();
  return (running = controller);
}

// The view follows the reply, unless the reader has scrolled up.
function following(change) {
  const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
  change();
  if (isAtEnd) scroller.scrollTop = scroller.scrollHeight;
}

function write(text) {
  prompt.value = text;
  fitPrompt();
}

function fitPrompt() {
  prompt.style.height = "auto";
  prompt.style.height = `${prompt.scrollHeight}px`;
}

async function connect() {
  try {
    const names = await listModels();
    const chosen = load("model");
    model.replaceChildren(...names.map((value) => element("option", { value, selected: value === chosen }, [value])));
    model.hidden = names.length < 2;
    byId("state").hidden = !model.hidden;
    byId("state").textContent = names[0];
  } catch (error) {
    byId("state").textContent = error.code === "E2006" ? "The model is loading…" : error.message;
    if (error.code !== "E1010") setTimeout(connect, 1000);
  }
}

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  const text = prompt.value;
  if (running || !text.trim()) return;
  write("");
  ask(text);
};
prompt.oninput = fitPrompt;
prompt.onkeydown = (event) => {
  // Safari ends a composition before it reports the Enter that ended it, as key 229.
  const isComposing = event.isComposing || event.keyCode === 229;
  const addsLine = event.shiftKey || (isTouch.matches && !event.ctrlKey && !event.metaKey);
  if (event.key !== "Enter" || isComposing || addsLine) return;
  event.preventDefault();
  byId("composer").requestSubmit();
};
byId("stop").onclick = () => running?.abort();
byId("new").onclick = () => {
  running?.abort();
  while (views.length) removeTurn();
  remember();
};
model.onchange = () => save("model", model.value);
document.onkeydown = ({ key, isComposing }) => {
  if (key !== "Escape" || isComposing || byId("unlock").open) return;
  if (running) running.abort();
  else showSettings(false);
};
window.onpagehide = remember;

load("turns", []).forEach(addTurn);
scroller.scrollTop = scroller.scrollHeight;
connect();
