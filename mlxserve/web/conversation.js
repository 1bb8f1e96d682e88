// The conversation: the one record that is both shown and sent. It is kept for the life of the tab.

export const turns = JSON.parse(sessionStorage.turns ?? "[]");

export const newReply = () => ({
  model: null,
  thought: "",
  answer: "",
  progress: { state: "waiting", thinking_tokens: 0, thinking_budget: null, has_budget: false },
  endedBy: null,
  hurried: null, // { text, isError } once Answer now is pressed
  ending: null, // { text, isError } once it is over
});

for (const turn of turns) {
  turn.reply.ending ??= { text: "Stopped by a reload." };
  turn.pictures ??= []; // an older version of the page may have stored the turn
}

function contentOf(text, pictures) {
  if (!pictures.length) return text;
  const parts = pictures.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return text ? [...parts, { type: "text", text }] : parts;
}

// Every question is sent, answered or not, and so is an answer that was cut.
export const messages = () =>
  turns.flatMap(({ question, pictures, reply }) => [
    { role: "user", content: contentOf(question, pictures) },
    ...(reply.answer ? [{ role: "assistant", content: reply.answer, reasoning_content: reply.thought }] : []),
  ]);

// Stores a value for the life of the tab. Returns false if the browser has no room for it.
export function keep(name, value) {
  try {
    sessionStorage[name] = JSON.stringify(value);
    return true;
  } catch {
    return false;
  }
}

export const save = () => keep("turns", turns);
