// An answer's text, shown as Markdown. The server renders it. While the answer streams, the blocks that can no
// longer change count as settled, and only the text after them is sent again.

import { element } from "./dom.js";
import { renderMarkdown } from "./server.js";
import { updateChildren } from "./trees.js";

const SHORTEST_PAUSE_MS = 50;
const [FIRST_RETRY_MS, LONGEST_RETRY_MS] = [1000, 30_000];
const COPIED_MS = 1500;

async function copyCode({ target: button }) {
  if (!button.matches(".copy")) return;
  try {
    await navigator.clipboard.writeText(button.closest("figure").querySelector("pre").textContent);
    button.textContent = "Copied";
  } catch {
    button.textContent = navigator.clipboard ? "Not allowed" : "Copying needs localhost";
  }
  clearTimeout(button.reset);
  button.reset = setTimeout(() => (button.textContent = "Copy"), COPIED_MS);
}

function lengthOfLines(text, lines) {
  const lineBreak = /\r\n?|\n/g;
  for (let line = 0; line < lines; line++) lineBreak.exec(text);
  return lineBreak.lastIndex;
}

// Rendering shares the server with the model, so a slow one is done less often.
function pauseAfterRendering(began) {
  const pause = Math.min(1000, Math.max(SHORTEST_PAUSE_MS, 3 * (performance.now() - began)));
  return new Promise((resolve) => setTimeout(resolve, pause));
}

export class AnswerView {
  node = element("div", { className: "answer", onclick: copyCode });
  #around;
  #blocks = [];
  #settled = { blocks: 0, length: 0 };
  #next = null;
  #turn = Promise.resolve(); // resolves when the next rendering may begin
  #shown;
  #retry = { timer: 0, pause: FIRST_RETRY_MS };

  // Every change to the page is passed to `around` as a function, so that the chat can keep its scroll position.
  constructor(around) {
    this.#around = around;
  }

  // Resolves once this text, or a later one that took its place, is on the page.
  show(text, isWhole) {
    clearTimeout(this.#retry.timer);
    if (!this.#next) {
      const began = this.#turn.then(() => performance.now());
      this.#shown = began.then(() => this.#render());
      this.#turn = Promise.allSettled([this.#shown]).then(() => began).then(pauseAfterRendering);
    }
    this.#next = { text, isWhole };
    return this.#shown;
  }

  // A finished answer is rendered again from its start, since a formula or a reference link may span settled blocks.
  async #render() {
    const { text, isWhole } = this.#next;
    this.#next = null;
    const start = isWhole ? { blocks: 0, length: 0 } : this.#settled;
    // If the server is gone or refuses, the text is shown as it was written.
    const rendering = await this.#renderFrom(start, text).catch((error) => {
      if (error.status !== 400 && !this.#next) this.#showLater(text, isWhole);
    });
    const unrendered = ["p", {}, text.slice(this.#settled.length)];
    const blocks = rendering ?? [...this.#blocks.slice(0, this.#settled.blocks), unrendered];
    this.#around(() => updateChildren(this.node, this.#blocks, blocks));
    this.#blocks = blocks;
  }

  #showLater(text, isWhole) {
    const { pause } = this.#retry;
    const timer = setTimeout(() => this.node.isConnected && this.show(text, isWhole), pause);
    this.#retry = { timer, pause: Math.min(2 * pause, LONGEST_RETRY_MS) };
  }

  async #renderFrom(start, text) {
    const rest = text.slice(start.length);
    const rendering = await renderMarkdown(rest);
    this.#settled = {
      blocks: start.blocks + rendering.settled_blocks,
      length: start.length + lengthOfLines(rest, rendering.settled_lines),
    };
    return [...this.#blocks.slice(0, start.blocks), ...rendering.blocks];
  }
}
