// The chat view.

import { refreshModels, requestFields } from "./controls.js";
import { messages, newReply, save, turns } from "./conversation.js";
import { byId, element, setEnabled, tokens } from "./dom.js";
import { Follower } from "./following.js";
import { pictureNode } from "./pictures.js";
import { ReplyView } from "./reply.js";
import { answerNow, streamChat } from "./server.js";
import { Tray } from "./tray.js";

// Safari gives this code to the Enter that confirms a word in an input method, such as Japanese.
const INPUT_METHOD_KEY_CODE = 229;

const [transcript, box] = [byId("transcript"), byId("message")];
const follower = new Follower(transcript);
const tray = new Tray(follower.around);
const views = new WeakMap();
let running = null; // the request whose reply is streaming

export const resumeChat = () => follower.resume();

function viewOf(turn) {
  if (!views.has(turn)) {
    const reply = new ReplyView(hurry, follower.around);
    const pictures = element("div", { className: "pictures" }, ...turn.pictures.map(pictureNode));
    views.set(turn, { question: element("article", { className: "question" }, pictures, turn.question), reply });
    reply.draw(turn.reply);
  }
  return views.get(turn);
}

// Call this after a turn is added, ended or taken back.
function showConversation() {
  const losesFocus = document.activeElement.matches("body, #send, #stop, #last-turn button, .hurry");
  follower.around(() => {
    const nodes = new Set(turns.map(viewOf).flatMap(({ question, reply }) => [question, reply.node]));
    for (const node of transcript.querySelectorAll(":scope > article")) if (!nodes.delete(node)) node.remove();
    byId("last-turn").before(...nodes);
    byId("welcome").hidden = turns.length > 0;
    byId("last-turn").hidden = !turns.length || Boolean(running);
  });
  setEnabled(byId("send"), !running);
  byId("stop").classList.toggle("absent", !running);
  byId("unsaved").hidden = save();
  if (losesFocus) box.focus();
}

const drawReply = (turn) => follower.around(() => viewOf(turn).reply.draw(turn.reply));

// Asks the server to end the thinking and answer now.
function hurry() {
  box.focus();
  if (!running) return;
  const { id, turn } = running;
  const note = (text, isError) => {
    turn.reply.hurried = { text, isError };
    drawReply(turn);
  };
  note("Asked to answer…");
  // A request has no id until its first chunk arrives. `receive` calls this again then.
  if (id) answerNow(id).catch((error) => error.code === "request_not_found" || note(error.message, true));
}

function figures({ usage, timings }, reply, wasCut) {
  const cached = Math.round((100 * usage.prompt_tokens_details.cached_tokens) / usage.prompt_tokens);
  const parts = [
    tokens(usage.completion_tokens),
    `${cached}% of ${tokens(usage.prompt_tokens, "prompt token")} cached`,
    `${timings.predicted_per_second.toFixed(1)} tok/s`,
  ];
  if (wasCut) parts.push("cut off at the token limit");
  else if (!reply.answer) parts.push("ended with no answer");
  return parts.join(" · ");
}

// Fills in `reply` from the server's stream, and returns its figures.
async function receive(reply, request, onChange) {
  await refreshModels(request.aborter.signal); // the server may have restarted with another model
  let wasCut = false;
  for await (const chunk of streamChat({ ...requestFields(), messages: messages() }, request.aborter.signal)) {
    const isFirst = !request.id;
    request.id = chunk.id;
    if (isFirst && reply.hurried) hurry();
    const [choice] = chunk.choices;
    reply.model = chunk.model;
    reply.progress = chunk.progress ?? reply.progress;
    reply.endedBy = chunk.thinking?.ended_by ?? reply.endedBy;
    reply.thought += choice?.delta.reasoning_content ?? "";
    reply.answer += choice?.delta.content ?? "";
    wasCut ||= choice?.finish_reason === "length";
    if (chunk.usage) return figures(chunk, reply, wasCut);
    onChange();
  }
  throw new Error("The server went away before the reply ended.");
}

function endingOf(error) {
  if (error.name === "AbortError") return { text: "Stopped." };
  if (error.code === "request_cancelled") return { text: "Cancelled from Status, or by another app." };
  return { text: error.message, isError: true };
}

async function ask({ question, pictures }) {
  const turn = { question, pictures, reply: newReply() };
  const request = { aborter: new AbortController(), id: null, turn };
  turns.push(turn);
  running = request;
  showConversation();
  follower.goToEnd();
  byId("announcer").textContent = "Working on a reply. Escape answers now.";

  let frame = 0;
  const draw = () => {
    frame = 0;
    drawReply(turn);
  };
  const drawInNextFrame = () => (frame ||= requestAnimationFrame(draw));
  try {
    turn.reply.ending = { text: await receive(turn.reply, request, drawInNextFrame) };
    byId("announcer").textContent = turn.reply.answer;
  } catch (error) {
    turn.reply.ending = endingOf(error);
    byId("announcer").textContent = turn.reply.ending.text;
  }
  cancelAnimationFrame(frame);
  draw();
  running = null;
  showConversation();
}

byId("composer").onsubmit = async (event) => {
  event.preventDefault();
  if (!(await tray.isReady())) return;
  const [question, { pictures }] = [box.value.trim(), tray];
  if (running || !(question || pictures.length)) return;
  box.value = "";
  tray.set([]);
  ask({ question, pictures });
};
box.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === INPUT_METHOD_KEY_CODE) return;
  event.preventDefault();
  byId("composer").requestSubmit();
};
document.addEventListener("keydown", (event) => event.key === "Escape" && running && hurry());
byId("stop").onclick = () => running?.aborter.abort();
byId("try-again").onclick = () => ask(turns.pop());
byId("edit").onclick = () => {
  const { question, pictures } = turns.pop();
  box.value = [question, box.value].filter(Boolean).join("\n\n");
  showConversation(); // first, since it frees the storage that the pictures took
  tray.set([...pictures, ...tray.pictures]);
  box.focus();
};
byId("new-chat").onclick = () => {
  running?.aborter.abort();
  turns.length = 0;
  showConversation();
  tray.set(tray.pictures); // there may be room to keep them now
  location.hash = "#chat";
  box.focus();
};
// Stop the reply before leaving. Otherwise the browser breaks the stream, which looks like a fault of the server.
addEventListener("beforeunload", () => running?.aborter.abort());
addEventListener("pagehide", () => {
  save();
  sessionStorage.draft = box.value;
});

box.value = sessionStorage.draft ?? "";
showConversation();
