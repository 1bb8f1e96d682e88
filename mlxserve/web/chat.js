// The chat view.

import { byId, element } from "./dom.js";
import { ReplyView } from "./reply.js";
import { answerNow, streamChat } from "./server.js";

const BUDGET_STEPS = [0, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, ""];

const transcript = byId("transcript");
let messages = [];
let serverBudget = null;
let serverPaces = false;
let running = null;

// A control that the user has changed keeps its value.
export function useServerDefaults({ thinking_budget: budget, pace_thinking: paces }) {
  if (byId("pace").checked === serverPaces) byId("pace").checked = paces;
  serverPaces = paces;
  if (chosenBudget() === serverBudget) byId("budget").value = budget ?? "";
  serverBudget = budget;
  byId("budget").placeholder = budget ?? "none";
  moveSlider();
}

function chosenBudget() {
  return byId("budget").value === "" ? null : Number(byId("budget").value);
}

function moveSlider() {
  const budget = chosenBudget() ?? serverBudget ?? Infinity;
  const slider = byId("budget-slider");
  slider.max = BUDGET_STEPS.length - (serverBudget === null ? 1 : 2); // no number means the server's own
  slider.value = BUDGET_STEPS.findIndex((step) => step === "" || step >= budget);
  slider.ariaValueText = budget === Infinity ? "No budget" : `${budget} tokens`;
}

function keepingScrolled(change) {
  const wasAtEnd = transcript.scrollHeight - transcript.scrollTop - transcript.clientHeight < 80;
  change();
  if (wasAtEnd) transcript.scrollTop = transcript.scrollHeight;
}

function setRunning(state) {
  const losesFocus = [document.body, byId("send"), byId("stop")].includes(document.activeElement);
  running = state;
  byId("send").hidden = Boolean(state);
  byId("stop").hidden = !state;
  if (losesFocus) byId("message").focus();
}

function hurry() {
  if (running?.id) answerNow(running.id);
  else if (running) running.isImpatient = true; // it has no id until the server takes it
  byId("message").focus();
}

async function ask(text) {
  const [history, question] = [messages, { role: "user", content: text }];
  const view = new ReplyView(chosenBudget() ?? serverBudget, hurry);
  const state = { aborter: new AbortController(), id: null };
  byId("welcome").hidden = true;
  transcript.append(element("article", { className: "question" }, text), view.node);
  transcript.scrollTop = transcript.scrollHeight;
  byId("announcer").textContent = "Working on a reply. Escape answers now.";
  setRunning(state);

  const fields = {
    model: byId("model").value,
    messages: [...history, question],
    thinking_budget: chosenBudget(),
    pace_thinking: byId("pace").checked,
  };
  const end = {};
  let frame = 0;
  try {
    for await (const chunk of streamChat(fields, state.aborter.signal)) {
      if (!state.id && state.isImpatient) answerNow(chunk.id);
      state.id = chunk.id;
      Object.assign(end, chunk, { finishReason: chunk.choices[0]?.finish_reason ?? end.finishReason });
      view.add(chunk.choices[0]?.delta ?? {});
      frame ||= requestAnimationFrame(() => {
        frame = 0;
        keepingScrolled(() => view.draw());
      });
    }
    if (!end.usage) throw new Error("The reply broke off.");
    keepingScrolled(() => view.finish(end));
    byId("announcer").textContent = view.turn.content;
  } catch (error) {
    const wasStopped = error.name === "AbortError" || error.code === "request_cancelled";
    keepingScrolled(() => view.close(wasStopped ? "Stopped." : error.message, !wasStopped));
    byId("announcer").textContent = wasStopped ? "Stopped." : error.message;
    if (!wasStopped && !view.turn.content) byId("message").value ||= text;
  }
  if (view.turn.content) history.push(question, view.turn);
  setRunning(null);
}

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  const text = byId("message").value.trim();
  if (running || !text) return;
  byId("message").value = "";
  ask(text);
};
byId("message").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
  event.preventDefault();
  byId("composer").requestSubmit();
};
document.addEventListener("keydown", (event) => event.key === "Escape" && running && hurry());
byId("stop").onclick = () => running.aborter.abort();
byId("budget").oninput = moveSlider;
byId("budget-slider").oninput = (event) => {
  byId("budget").value = BUDGET_STEPS[event.target.value];
  moveSlider();
};
byId("new-chat").onclick = () => {
  running?.aborter.abort();
  messages = [];
  byId("welcome").hidden = false;
  transcript.replaceChildren(byId("welcome"));
  location.hash = "#chat";
  byId("message").focus();
};
