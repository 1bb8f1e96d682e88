// The status view.

import { byId, element } from "./dom.js";
import { showPlot } from "./plot.js";
import { showRequests } from "./requests.js";
import { getRequests } from "./server.js";

function bytes(size) {
  return size >= 1e9 ? `${(size / 1e9).toFixed(1)} GB` : `${(size / 1e6).toFixed(size < 1e8 ? 1 : 0)} MB`;
}

function showCards(status) {
  byId("memory").textContent = bytes(status.memory_bytes);
  byId("capacity").textContent = `of ${bytes(status.memory_capacity_bytes)}`;
  Object.assign(byId("memory-meter"), { max: status.memory_capacity_bytes || 1, value: status.memory_bytes });
  byId("cache").textContent = bytes(status.cache_bytes);
  const share = Math.round((100 * status.cached_tokens) / status.prompt_tokens);
  byId("cache-share").textContent = status.prompt_tokens ? `${share}% of prompt tokens came from it` : "No requests yet";
  const wanted = new Set([...status.in_use, ...(status.status === "loading" ? [status.default_model] : [])]);
  const models = [...new Set([...Object.keys(status.loaded), ...wanted])].map((name) =>
    element("li", {}, name, element("p", {}, name in status.loaded ? bytes(status.loaded[name]) : "Loading…")),
  );
  byId("loaded").replaceChildren(...(models.length ? models : [element("p", {}, "Nothing until the next request")]));
}

export async function showStatus(status) {
  showRequests(await getRequests());
  byId("status-view").classList.remove("stale");
  showCards(status);
  showPlot(status.recent_thoughts);
}

// What was last known of the server may no longer be true.
export function showNoStatus() {
  showRequests([], "Unknown");
  byId("status-view").classList.add("stale");
}
