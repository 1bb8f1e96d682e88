// The running requests of every app, on the status view.

import { byId, element, isEnabled, setEnabled, tokens } from "./dom.js";
import { describeProgress, newMeter, showProgress } from "./progress.js";
import { answerNow, cancel } from "./server.js";

const STATES = { waiting: "Waiting", reading: "Reading the prompt", thinking: "Thinking", answering: "Answering" };
const LINGER_MS = 2000;
const TOUCH_LINGER_MS = 60_000;

const rows = new Map();
let touchedAt = 0;
let usesMouse = false; // what a finger has touched stays in :hover
addEventListener("pointerover", ({ pointerType }) => (usesMouse = pointerType === "mouse"));

// A finger does not hover, so it counts as over the list until it touches something else.
addEventListener("pointerdown", ({ pointerType, target }) => {
  touchedAt = pointerType !== "mouse" && byId("requests").contains(target) ? Date.now() : 0;
});

// A row is updated in place, or its buttons would lose the keyboard's focus each second.
class Row {
  endedAt = null;
  #who = element("div");
  #doing = element("span");
  #meter = newMeter();
  #hurry = element("button", { type: "button", className: "hurry" }, "Answer now");
  #cancel = element("button", { type: "button" }, "Cancel");
  #pending = null; // "answer" or "cancel", from the click until the server has acted on it
  #failure = null;
  #failedAt = 0;
  node = element("li", { role: "group" }, this.#who, element("div", {}, this.#doing, this.#meter), this.#hurry, this.#cancel);

  constructor(id) {
    this.#hurry.onclick = () => isEnabled(this.#hurry) && this.#sendAction("answer", () => answerNow(id));
    this.#cancel.onclick = () => isEnabled(this.#cancel) && this.#sendAction("cancel", () => cancel(id));
  }

  show(request) {
    const client = request.client || "An app";
    const details = `${request.model} · ${tokens(request.prompt_tokens, "prompt token")} · ${Math.round(request.seconds)} s`;
    this.#who.replaceChildren(client, element("p", {}, details));
    this.node.ariaLabel = `${client}, ${request.model}`;
    this.endedAt = null;
    if (Date.now() - this.#failedAt > LINGER_MS) this.#failure = null; // the server answers again
    const isThinking = request.state === "thinking";
    if (this.#pending === "answer" && request.state === "answering") this.#pending = null;
    showProgress(this.#meter, { ...request, has_budget: isThinking && request.has_budget });
    this.#say(STATES[request.state] + (isThinking ? ` · ${describeProgress(request)}` : ""), request.state !== "answering");
  }

  end(word) {
    this.endedAt ??= Date.now();
    this.#doing.textContent = word ?? (this.#pending === "cancel" ? "Cancelled" : "Ended");
    this.#doing.classList.remove("error");
    this.#meter.hidden = true;
    for (const button of [this.#hurry, this.#cancel]) setEnabled(button, false);
  }

  #say(state, canHurry) {
    const pendingText = { answer: "Asked to answer…", cancel: "Cancelling…" }[this.#pending];
    this.#doing.textContent = pendingText ?? this.#failure ?? state;
    this.#doing.classList.toggle("error", Boolean(this.#failure));
    setEnabled(this.#hurry, canHurry && !this.#pending);
    setEnabled(this.#cancel, this.#pending !== "cancel");
  }

  async #sendAction(action, send) {
    [this.#pending, this.#failure] = [action, null];
    this.#say();
    byId("announcer").textContent = this.#doing.textContent;
    try {
      await send();
    } catch (error) {
      this.#pending = null;
      if (error.code === "request_not_found") return this.end();
      [this.#failure, this.#failedAt] = [error.message, Date.now()];
      if (!this.endedAt) this.#say(null, true);
    }
  }
}

// A row whose request is no longer listed shows `word`, if one is given, in place of "Ended".
export function showRequests(requests, word) {
  const list = byId("requests");
  // Taking a row away would slide another app's Cancel under the pointer.
  const isHovering = list.matches(":hover") && usesMouse;
  const isAiming = isHovering || Date.now() - touchedAt < TOUCH_LINGER_MS;
  for (const [id, row] of rows) {
    if (requests.some((request) => request.id === id)) continue;
    row.end(word);
    if (isAiming || Date.now() - row.endedAt <= LINGER_MS) continue;
    // Not the next row, where one more Enter would cancel another app's request.
    if (row.node.contains(document.activeElement)) byId("running-title").focus();
    rows.delete(id);
    row.node.remove();
  }
  for (const request of requests) {
    if (!rows.has(request.id)) rows.set(request.id, new Row(request.id));
    const row = rows.get(request.id);
    if (!row.node.isConnected) list.append(row.node);
    row.show(request);
  }
  byId("no-requests").hidden = rows.size > 0 || Boolean(word);
}
