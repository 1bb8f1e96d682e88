// Asking for the API key. It may be wanted in the middle of a sentence, so it never takes the keyboard from the user.

import { byId } from "./dom.js";
import { keep, kept } from "./storage.js";

const LONGEST_KEY_BYTES = 4096; // the server drops a request with a huge header, and never says why

const [form, field, note] = [byId("key-form"), byId("key"), byId("key-note")];
let hasTyped = false;
addEventListener("keydown", () => (hasTyped = true), { once: true });

export const currentKey = () => kept("key", "");

export function askForKey(signal) {
  note.textContent = currentKey() ? "That key was refused." : "It is kept in this tab only.";
  byId("connection").hidden = true;
  if (form.hidden) {
    form.hidden = false;
    if (!hasTyped && !byId("message").value) field.focus();
  }
  return new Promise((resolve, reject) => {
    form.addEventListener("key", resolve, { once: true });
    signal?.addEventListener("abort", () => reject(signal.reason));
  });
}

// The bar keeps the focus until now, or a key that is typed again would be sent as a message.
export function stopAskingForKey() {
  if (form.hidden) return;
  if (form.contains(document.activeElement)) byId("message").focus();
  form.hidden = true;
  form.dispatchEvent(new Event("key"));
}

form.onsubmit = (event) => {
  event.preventDefault();
  const bytes = new TextEncoder().encode(field.value.trim());
  field.value = "";
  if (bytes.length > LONGEST_KEY_BYTES || bytes.some((byte) => byte < 32 || byte === 127)) {
    note.textContent = "That is no key: it is too long, or has control characters.";
    return;
  }
  keep("key", String.fromCharCode(...bytes)); // a header holds bytes, one to a character
  form.dispatchEvent(new Event("key"));
};
// Esc here is not meant for a thought.
form.addEventListener("keydown", (event) => event.key === "Escape" && event.stopPropagation());
