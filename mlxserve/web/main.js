// Switches between the views, and keeps them current while the page is being looked at.

import { resumeChat } from "./chat.js";
import { refreshModels } from "./controls.js";
import { byId } from "./dom.js";
import { getStatus } from "./server.js";
import { showNoStatus, showStatus } from "./status.js";

const SETTINGS = ["default_model", "thinking_budget", "max_thinking_budget", "pace_thinking", "stop_thinking_when_sure"];

let knownSettings = null;
let isRefreshing = false;

async function refresh() {
  if (document.hidden || isRefreshing) return;
  isRefreshing = true;
  try {
    const status = await getStatus();
    if (!byId("status-view").hidden) await showStatus(status);
    byId("connection").hidden = true;
    // Listing the models reads the disk, so it is done only when the server's settings have changed.
    const settings = String(SETTINGS.map((name) => status[name]));
    if (status.status === "ok" && settings !== knownSettings) {
      await refreshModels();
      knownSettings = settings;
    }
  } catch (error) {
    knownSettings = null;
    Object.assign(byId("connection"), { hidden: false, textContent: error.message });
    showNoStatus();
  }
  isRefreshing = false;
}

function showView() {
  const view = location.hash === "#status" ? "status" : "chat";
  for (const link of document.querySelectorAll("nav a")) {
    const name = link.hash.slice(1);
    link.ariaCurrent = name === view ? "page" : null;
    byId(`${name}-view`).hidden = name !== view;
  }
  if (view === "chat") resumeChat();
  refresh();
}

// The first click of a double click may change what is under the pointer, so the second does nothing.
function ignoreRepeatedClick(event) {
  if (event.detail < 2 || !event.target.closest("button")) return;
  event.preventDefault();
  event.stopPropagation();
}

addEventListener("click", ignoreRepeatedClick, { capture: true });
addEventListener("hashchange", showView);
addEventListener("focus", () => (knownSettings = null)); // a model may have been pulled meanwhile
setInterval(refresh, 1000);
showView();
