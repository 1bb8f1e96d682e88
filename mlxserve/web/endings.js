// The line under a reply that is over: its figures, or what went wrong and the way out.

import { tokens } from "./dom.js";

// The server's advice for these is about fields that the page does not have.
const OWN_WORDS = {
  invalid_thinking_budget: "That thinking budget leaves no room for an answer. Lower it, and try again.",
  context_length_exceeded: "This chat is too long for the model.",
};
const TOO_LONG = "Edit the question, or start a new chat.";
// The refusals that the question itself may cause, with what to do about each.
const WAYS_OUT = {
  context_length_exceeded: TOO_LONG,
  request_too_large: TOO_LONG,
  unsupported_content: "Try again with another model, or edit the question to take the file out.",
  invalid_request: "",
  insufficient_memory: "",
};

export function figuresOf({ usage, timings }, { hasAnswer, wasCut, lacksPictures }) {
  const cached = Math.round((100 * usage.prompt_tokens_details.cached_tokens) / usage.prompt_tokens);
  const parts = [
    tokens(usage.completion_tokens),
    `${cached}% of ${tokens(usage.prompt_tokens, "prompt token")} cached`,
    `${timings.predicted_per_second.toFixed(1)} tok/s`,
  ];
  const warnings = [
    wasCut ? "cut off at the token limit" : !hasAnswer && "ended with no answer",
    lacksPictures && "without seeing the pictures",
  ].filter(Boolean);
  return { text: [...parts, ...warnings].join(" · "), spoken: warnings.join(", ") };
}

export function endingOf({ name, code, message }) {
  if (name === "AbortError") return { text: "Stopped." };
  if (code === "request_cancelled") return { text: "Cancelled from Status, or by another app." };
  const cause = OWN_WORDS[code] ?? message.replace(/ in messages\[\d+\][\w.[\]]*/, "");
  return { text: [cause, WAYS_OUT[code]].filter(Boolean).join(" "), isError: true, isLeftOut: code in WAYS_OUT };
}
