import { useServerDefaults } from "./chat.js";
import { byId, element } from "./dom.js";
import { get } from "./server.js";
import { refreshStatus } from "./status.js";

function showView() {
  const view = location.hash === "#status" ? "status" : "chat";
  for (const link of document.querySelectorAll("nav a")) {
    const name = link.hash.slice(1);
    link.ariaCurrent = name === view ? "page" : null;
    byId(`${name}-view`).hidden = name !== view;
  }
  refreshStatus();
}

async function loadModels() {
  try {
    const models = (await get("/v1/models")).data;
    byId("model").replaceChildren(...models.map(({ id }) => element("option", { value: id }, id)));
    const chosenModel = () => models.find(({ id }) => id === byId("model").value);
    byId("model").onchange = () => useServerDefaults(chosenModel());
    useServerDefaults(chosenModel());
  } catch {
    setTimeout(loadModels, 2000);
  }
}

addEventListener("hashchange", showView);
setInterval(refreshStatus, 1000);
showView();
loadModels();
