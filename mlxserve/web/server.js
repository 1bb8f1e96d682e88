// Calls to the server, asking for the API key when it wants one.

import { byId } from "./dom.js";

let askingForKey = null;

function askForKey() {
  askingForKey ??= new Promise((resolve) => {
    const dialog = byId("key-dialog");
    byId("key-note").textContent = sessionStorage.apiKey ? "That key was refused." : "It is kept in this tab only.";
    byId("key").value = "";
    dialog.oncancel = () => (byId("key").value = "");
    dialog.onclose = () => {
      // A header holds bytes, so spell the key's UTF-8 one byte to a character.
      sessionStorage.apiKey = String.fromCharCode(...new TextEncoder().encode(byId("key").value.trim()));
      askingForKey = null;
      resolve();
    };
    dialog.showModal();
  });
  return askingForKey;
}

const serverError = ({ error }) => Object.assign(new Error(error.message), { code: error.code });

async function send(path, options) {
  for (;;) {
    const headers = sessionStorage.apiKey ? { Authorization: `Bearer ${sessionStorage.apiKey}` } : {};
    const response = await fetch(path, { ...options, headers }).catch((error) => {
      throw error.name === "AbortError" ? error : new Error("The server does not answer.");
    });
    if (response.ok) return response;
    if (response.status !== 401) throw serverError(await response.json());
    await askForKey();
  }
}

export const get = async (path) => (await send(path)).json();

// These fail only if the request has just ended, which is what was wanted.
export const answerNow = (id) => send(`/v1/requests/${id}/answer-now`, { method: "POST" }).catch(() => {});
export const cancel = (id) => send(`/v1/requests/${id}`, { method: "DELETE" }).catch(() => {});

export async function* streamChat(fields, signal) {
  const body = { ...fields, stream: true, stream_options: { include_usage: true }, reasoning_format: "separate" };
  const response = await send("/v1/chat/completions", { method: "POST", body: JSON.stringify(body), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const lines = (unfinished + part.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((text) => text.startsWith("data: {"))) {
      const chunk = JSON.parse(line.slice(6));
      if (chunk.error) throw serverError(chunk);
      yield chunk;
    }
  }
}
