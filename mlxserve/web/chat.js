// The chat view.

import { attachmentNode } from "./attachments.js";
import { currentModel, refreshModels, requestFields } from "./controls.js";
import * as conversation from "./conversation.js";
import { byId, element, setEnabled } from "./dom.js";
import { endingOf, figuresOf } from "./endings.js";
import { Follower } from "./following.js";
import { ReplyView } from "./reply.js";
import { answerNow, streamChat } from "./server.js";
import { keep, kept } from "./storage.js";
import { Tray } from "./tray.js";

// Safari gives this code to the Enter that confirms a word in an input method, such as Japanese.
const INPUT_METHOD_KEY_CODE = 229;

const { turns } = conversation;
const [transcript, box] = [byId("transcript"), byId("message")];
const follower = new Follower(transcript);
const tray = new Tray(follower.around);
const previousChatButtons = document.querySelectorAll(".previous-chat");
const views = new WeakMap(); // of turns' questions, and of replies
let running = null; // the request whose reply is streaming

export const resumeChat = () => follower.resume();

function questionNode(turn) {
  if (!views.has(turn)) {
    const attachments = element("div", { className: "attachments" }, ...turn.attachments.map(attachmentNode));
    views.set(turn, element("article", { className: "question" }, attachments, turn.question));
  }
  views.get(turn).classList.toggle("left-out", Boolean(turn.reply.ending?.isLeftOut));
  return views.get(turn);
}

// An earlier answer stays until the new reply has begun.
const shownReply = ({ earlier, reply }) => (earlier && !reply.thought && !reply.answer ? earlier : reply);

function viewOf(reply) {
  if (!views.has(reply)) views.set(reply, new ReplyView(hurry, follower.around)).get(reply).draw(reply);
  return views.get(reply);
}

function showTurns() {
  const nodes = new Set(turns.flatMap((turn) => [questionNode(turn), viewOf(shownReply(turn)).node]));
  for (const node of transcript.querySelectorAll(":scope > article")) if (!nodes.delete(node)) node.remove();
  byId("last-turn").before(...nodes);
}

// Call this after a turn is added, ended or taken back.
function showConversation() {
  const losesFocus = document.activeElement.matches("body, #send, #stop, #transcript button:not(.copy)");
  follower.around(() => {
    showTurns();
    byId("welcome").hidden = turns.length > 0;
    byId("last-turn").hidden = !turns.length || Boolean(running);
    for (const button of previousChatButtons) button.hidden = !conversation.hasPreviousChat();
  });
  setEnabled(byId("send"), !running);
  byId("stop").classList.toggle("absent", !running);
  byId("unsaved").hidden = conversation.save();
  tray.showNote();
  if (losesFocus) box.focus();
}

function drawReply(turn) {
  const reply = shownReply(turn);
  follower.around(() => {
    if (!viewOf(reply).node.isConnected) showTurns();
    viewOf(reply).draw(reply);
  });
}

// Asks the server to end the thinking and answer now.
function hurry() {
  box.focus();
  if (!running) return;
  const { id, turn } = running;
  const note = (text, isError) => {
    turn.reply.hurried = { text, isError };
    if (turn.earlier) turn.earlier.retry = turn.reply.hurried;
    drawReply(turn);
  };
  note("Asked to answer…");
  // A request has no id until its first chunk arrives. `receive` calls this again then.
  if (id) answerNow(id).catch((error) => error.code === "request_not_found" || note(error.message, true));
}

// Fills in `reply` from the server's stream, and returns its figures.
async function receive(reply, request, onChange) {
  await refreshModels(request.aborter.signal); // the server may have restarted with another model
  const lacksPictures = currentModel()?.vision === false && conversation.hasPictures();
  reply.couldSee = currentModel()?.vision;
  let wasCut = false;
  for await (const chunk of streamChat({ ...requestFields(), messages: conversation.messages() }, request.aborter.signal)) {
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
    if (chunk.usage) return figuresOf(chunk, { hasAnswer: Boolean(reply.answer), wasCut, lacksPictures });
    onChange();
  }
  throw new Error("The server went away before the reply ended.");
}

async function announce(reply) {
  const answer = reply.answer && !reply.retry ? await viewOf(reply).spokenAnswer(reply) : "";
  const { spoken, text } = reply.retry ?? reply.ending;
  byId("announcer").textContent = `${spoken ?? text} ${answer}`;
}

async function ask(turn) {
  turn.earlier = turn.reply?.answer ? Object.assign(turn.reply, { retry: { text: "Trying again…" } }) : null;
  turn.reply = conversation.newReply();
  const request = { aborter: new AbortController(), id: null, turn };
  running = request;
  showConversation();
  drawReply(turn);
  follower.goToEnd();
  byId("announcer").textContent = "Working on a reply. Escape answers now.";

  let frame = 0;
  const draw = () => {
    frame = 0;
    drawReply(turn);
  };
  const drawInNextFrame = () => (frame ||= requestAnimationFrame(draw));
  conversation.endTurn(turn, await receive(turn.reply, request, drawInNextFrame).catch(endingOf));
  cancelAnimationFrame(frame);
  draw();
  running = null;
  showConversation();
  announce(turn.reply);
}

// The first line keeps its indentation, since it may be code.
const withoutBlankEnds = (text) => text.trimEnd().replace(/^\s*\n/, "");

function changeChat(change) {
  running?.aborter.abort();
  change();
  showConversation();
  tray.set(tray.attachments); // there may be room to keep them now
  location.hash = "#chat";
  follower.goToEnd();
  box.focus();
}

byId("composer").onsubmit = async (event) => {
  event.preventDefault();
  if (!(await tray.isReady())) return;
  const [question, { attachments }] = [withoutBlankEnds(box.value), tray];
  if (running || !(question || attachments.length)) return;
  box.value = "";
  tray.set([]);
  if (turns.length) {
    turns.at(-1).reply.retry = null;
    drawReply(turns.at(-1));
  }
  turns.push({ question, attachments });
  ask(turns.at(-1));
};
box.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === INPUT_METHOD_KEY_CODE) return;
  event.preventDefault();
  byId("composer").requestSubmit();
};
document.addEventListener("keydown", (event) => event.key === "Escape" && running && hurry());
byId("stop").onclick = () => running?.aborter.abort();
byId("try-again").onclick = () => ask(turns.at(-1));
byId("edit").onclick = () => {
  const { question, attachments } = turns.pop();
  box.value = [question, box.value].filter(Boolean).join("\n\n");
  showConversation(); // first, since it frees the storage that the attachments took
  tray.set([...attachments, ...tray.attachments]);
  box.focus();
};
byId("new-chat").onclick = () => changeChat(conversation.startNewChat);
for (const button of previousChatButtons) button.onclick = () => changeChat(conversation.swapChats);
// Stop the reply before leaving. Otherwise the browser breaks the stream, which looks like a fault of the server.
addEventListener("beforeunload", () => running?.aborter.abort());
addEventListener("pagehide", () => {
  conversation.save();
  keep("draft", box.value);
});

box.value = kept("draft", "");
showConversation();
