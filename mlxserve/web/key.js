// Asking for the API key. It may be wanted in the middle of a sentence, so it never takes the keyboard from the user.

import { byId } from "./dom.js";

const LONGEST_KEY_BYTES = 4096; // the server drops a request with a huge header, and never says why

const [form, field, note] = [byId("key-form"), byId("key"), byId("key-note")];
let hasTyped = false;
addEventListener("keydown", () => (hasTyped = true), { once: true });

export function askForKey(signal) {
  if (form.hidden) {
    note.textContent = sessionStorage.apiKey ? "That key was refused." : "It is kept in this tab only.";
    form.hidden = false;
    if (!hasTyped && !byId("message").value) field.focus();
  }
  return new Promise((resolve, reject) => {
    form.addEventListener("key", resolve, { once: true });
    signal?.addEventListener("abort", () => reject(signal.reason));
  });
}

form.onsubmit = (event) => {
  event.preventDefault();
  const bytes = new TextEncoder().encode(field.value.trim());
  field.value = "";
  if (bytes.length > LONGEST_KEY_BYTES || bytes.some((byte) => byte < 32 || byte === 127)) {
    note.textContent = "That is no key: it is too long, or has control characters.";
    return;
  }
  sessionStorage.apiKey = String.fromCharCode(...bytes); // a header holds bytes, one to a character
  form.hidden = true;
  byId("message").focus();
  form.dispatchEvent(new Event("key"));
};
// Esc here is not meant for a thought.
form.addEventListener("keydown", (event) => event.key === "Escape" && event.stopPropagation());
