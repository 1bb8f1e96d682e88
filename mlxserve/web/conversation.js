// The conversation: the one record that is both shown and sent. It is kept for the life of the tab.

import { asPart, isPicture } from "./attachments.js";
import { forget, isKept, keep, kept } from "./storage.js";

// A turn has a question, its attachments and a reply. While that is a second try, it also has the earlier reply.
export const turns = kept("chat", []);
let previousChat = kept("previousChat", []);

export const newReply = () => ({
  model: null,
  thought: "",
  answer: "",
  progress: { state: "waiting", thinking_tokens: 0, thinking_budget: null, has_budget: false },
  endedBy: null,
  couldSee: false,
  hurried: null, // { text, isError } once Answer now is pressed
  ending: null, // { text, isError, isLeftOut } once it is over
  retry: null, // { text, isError } about another try that has given no answer
});

// A try that gave no answer does not replace one that did.
export function endTurn(turn, ending) {
  if (turn.earlier && !turn.reply.answer) turn.reply = Object.assign(turn.earlier, { retry: ending });
  else turn.reply.ending = ending;
  turn.earlier = null;
}

for (const turn of [...turns, ...previousChat]) if (!turn.reply.ending) endTurn(turn, { text: "Stopped by a reload." });

export const hasPreviousChat = () => previousChat.length > 0;

export function swapChats() {
  previousChat = turns.splice(0, Infinity, ...previousChat);
}

export function startNewChat() {
  if (turns.length) previousChat = turns.splice(0);
}

// A question that the server refuses would have every later one refused too.
const turnsToSend = () => turns.filter(({ reply }) => !reply.ending?.isLeftOut);

export const hasPictures = () => turnsToSend().some(({ attachments }) => attachments.some(isPicture));

// Only the server knows whether a PDF has scans. It refuses them at once, unless the model can see.
export const mayHaveScans = () => turnsToSend().some(({ attachments, reply }) => reply.couldSee && attachments.length);

function contentOf(text, attachments) {
  if (!attachments.length) return text;
  return [...attachments.map(asPart), ...(text ? [{ type: "text", text }] : [])];
}

// A question is sent even if it has no answer, and so is an answer that was cut.
export const messages = () =>
  turnsToSend().flatMap(({ question, attachments, reply }) => [
    { role: "user", content: contentOf(question, attachments) },
    ...(reply.answer ? [{ role: "assistant", content: reply.answer, reasoning_content: reply.thought }] : []),
  ]);

export const wouldLosePreviousChat = () => hasPreviousChat() && !isKept("previousChat");

export function save() {
  forget("previousChat");
  const isSaved = keep("chat", turns);
  keep("previousChat", previousChat);
  return isSaved;
}
