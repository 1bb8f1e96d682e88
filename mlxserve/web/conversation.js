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

for (const { reply } of turns) reply.ending ??= { text: "Stopped by a reload." };

// Every question goes, answered or not, and so does an answer that was cut.
export const messages = () =>
  turns.flatMap(({ question, reply }) => [
    { role: "user", content: question },
    ...(reply.answer ? [{ role: "assistant", content: reply.answer, reasoning_content: reply.thought }] : []),
  ]);

// False if the browser has no room for it.
export function save() {
  try {
    sessionStorage.turns = JSON.stringify(turns);
    return true;
  } catch {
    return false;
  }
}
