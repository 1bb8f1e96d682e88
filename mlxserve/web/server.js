// Calls to the server, asking for the API key when it wants one.

import { askForKey, currentKey, stopAskingForKey } from "./key.js";

// A server that is hung accepts the connection, and then says nothing.
const TIMEOUT_MS = 4000;

const serverError = ({ error }, status) => Object.assign(new Error(error.message), { code: error.code, status });

// The browser's own words for a lost connection, such as "network error", help nobody.
const explainAs = (message) => (error) => {
  throw error.name === "AbortError" ? error : new Error(message);
};
const noAnswer = explainAs("The server does not answer.");

// Without a `signal` of the caller's, it gives up after a few seconds.
async function send(path, { signal, ...options } = {}) {
  for (;;) {
    const key = currentKey();
    const headers = key ? { Authorization: `Bearer ${key}` } : {};
    const all = { ...options, headers, signal: signal ?? AbortSignal.timeout(TIMEOUT_MS) };
    const response = await fetch(path, all).catch(noAnswer);
    if (response.status !== 401) stopAskingForKey();
    if (response.ok) return response;
    if (response.status !== 401) throw serverError(await response.json().catch(noAnswer), response.status);
    if (key === currentKey()) await askForKey(signal); // unless another call has just got one
  }
}

const call = async (path, options) => (await send(path, options)).json().catch(noAnswer);

export const getStatus = () => call("/v1/status");
export const getRequests = async () => (await call("/v1/requests")).data;
export const getModels = async (signal) => (await call("/v1/models", { signal })).data;
export const renderMarkdown = (text) => call("/page/markdown", { method: "POST", body: JSON.stringify({ text }) });
export const answerNow = (id) => call(`/v1/requests/${id}/answer-now`, { method: "POST" });
export const cancel = (id) => call(`/v1/requests/${id}`, { method: "DELETE" });

export async function* streamChat(fields, signal) {
  const options = { include_usage: true, include_progress: true };
  const body = { ...fields, stream: true, stream_options: options, reasoning_format: "separate" };
  const response = await send("/v1/chat/completions", { method: "POST", body: JSON.stringify(body), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const read = () => reader.read().catch(explainAs("The server went away before the reply ended."));
  let unfinished = "";
  for (let part = await read(); !part.done; part = await read()) {
    const lines = (unfinished + part.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((text) => text.startsWith("data: {"))) {
      const chunk = JSON.parse(line.slice(6));
      if (chunk.error) throw serverError(chunk);
      yield chunk;
    }
  }
}
