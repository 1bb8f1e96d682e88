// The line under a reply that is over: its figures, or what went wrong and the way out.

import { tokens } from "./dom.js";

const LEFT_OUT = "Later messages go without this question.";
const TOO_LONG = "Edit the question, or start a new chat.";
// The refusals that the question itself causes, with what to do about each.
const WAYS_OUT = {
  context_length_exceeded: TOO_LONG,
  request_too_large: TOO_LONG,
  unsupported_content: "Edit the question to take the file out.",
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
  if (wasCut) parts.push("cut off at the token limit");
  else if (!hasAnswer) parts.push("ended with no answer");
  if (lacksPictures) parts.push("without seeing the pictures");
  return { text: parts.join(" · ") };
}

export function endingOf({ name, code, message }) {
  if (name === "AbortError") return { text: "Stopped." };
  if (code === "request_cancelled") return { text: "Cancelled from Status, or by another app." };
  // The server's advice is about fields that the page does not have.
  if (code === "invalid_thinking_budget") {
    return { text: "That thinking budget leaves no room for an answer. Lower it, and try again.", isError: true };
  }
  if (!(code in WAYS_OUT)) return { text: message, isError: true };
  return { text: [message, WAYS_OUT[code], LEFT_OUT].filter(Boolean).join(" "), isError: true, isLeftOut: true };
}
