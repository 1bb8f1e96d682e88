// One reply on the page: its thinking in a fold, its answer, and its figures.

import { AnswerView } from "./answer.js";
import { element } from "./dom.js";
import { Follower } from "./following.js";
import { describeProgress, newMeter, showProgress } from "./progress.js";

const LEFT_OUT = { text: "Later messages go without this question." };
const STATES = { waiting: "Waiting…", reading: "Reading…" };
const ENDINGS = {
  budget: "budget reached",
  reserve: "room kept for the answer",
  time: "time limit reached",
  loop: "going in circles",
  sure: "stopped when sure",
  client: "answered on request",
  shutdown: "server stopping",
};

export class ReplyView {
  #label = element("span", { className: "label" });
  #meter = newMeter();
  #thought = element("div", { className: "thought", tabIndex: 0 }, "");
  #thoughtFollower = new Follower(this.#thought);
  #fold = element("details", {}, element("summary", {}, this.#label, this.#meter), this.#thought);
  #hurry = element("button", { type: "button", className: "hurry", title: "Esc" }, "Answer now");
  #model = element("span", { className: "model-name" });
  #footer = element("footer");
  #answer;
  #wasThinking = false;

  constructor(answerNow, around) {
    this.#hurry.onclick = answerNow;
    this.#answer = new AnswerView(around);
    const parts = [this.#model, this.#fold, this.#hurry, this.#answer.node, this.#footer];
    this.node = element("article", { className: "reply" }, ...parts);
  }

  draw(reply) {
    const { progress, ending } = reply;
    this.#model.textContent = reply.model ?? "";
    this.#drawThought(reply);
    if (reply.answer) this.#answer.show(reply.answer, Boolean(ending));
    const note = ending ?? (progress.state === "answering" ? null : reply.hurried);
    const line = ({ text, isError }) => element("div", { className: isError ? "error" : "" }, text);
    const notes = [note ?? { text: STATES[progress.state] ?? "" }, ending?.isLeftOut && LEFT_OUT, reply.retry];
    this.#footer.replaceChildren(...notes.filter(Boolean).map(line));
  }

  // The answer as it is shown, without Markdown's signs.
  async spokenAnswer(reply) {
    await this.#answer.show(reply.answer, true);
    const copy = this.#answer.node.cloneNode(true);
    for (const button of copy.querySelectorAll("button")) button.remove();
    for (const block of copy.querySelectorAll("p, h1, h2, h3, h4, h5, h6, li, th, td, pre")) block.append(" ");
    return copy.textContent;
  }

  #drawThought({ thought, progress, endedBy, ending }) {
    const isThinking = progress.state === "thinking" && !ending;
    const parts = [isThinking ? "Thinking" : "Thought", describeProgress(progress), ENDINGS[endedBy]];
    this.#label.textContent = parts.filter(Boolean).join(" · ");
    showProgress(this.#meter, progress);
    this.#fold.hidden = !isThinking && !thought;
    this.#hurry.hidden = !isThinking;
    // It opens and closes by itself once each, and stays open for someone who has scrolled up to read.
    if (isThinking !== this.#wasThinking) this.#fold.open = isThinking || !this.#thoughtFollower.isFollowing;
    this.#wasThinking = isThinking;
    const text = this.#thought.firstChild;
    this.#thoughtFollower.around(() => text.appendData(thought.slice(text.length)));
  }
}
