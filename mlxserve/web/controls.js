// The model, and how it thinks. Each follows the server until the user changes it.

import { byId, element } from "./dom.js";
import { getModels } from "./server.js";
import { keep, kept } from "./storage.js";

const BUDGET_STEPS = [0, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, ""];

const chosen = kept("controls", { thinking: {} });
let models = [];

// A chosen model that the server no longer has gives way to the default, which is listed first.
export const currentModel = () => models.find(({ id }) => id === chosen.model) ?? models[0];

// A preset is a way of thinking, so each has choices of its own. Models share theirs.
const chosenThinking = () => (chosen.thinking[currentModel()?.is_preset ? `:${currentModel().id}` : ""] ??= {});

function serverBudget() {
  const limits = [currentModel()?.thinking_budget, currentModel()?.max_thinking_budget].filter(Number.isInteger);
  return limits.length ? Math.min(...limits) : null;
}

function serverManner() {
  const { pace_thinking: isPaced, stop_thinking_when_sure: stopsWhenSure } = currentModel() ?? {};
  return [isPaced && "paced", stopsWhenSure && "sure"].filter(Boolean).join(" ");
}

const typedBudget = () => (byId("budget").value === "" ? null : Number(byId("budget").value));

function moveSlider() {
  const budget = typedBudget() ?? serverBudget() ?? Infinity;
  const slider = byId("budget-slider");
  // The last step sends no budget. If the server has one, that would not mean "no limit", so the step is left out.
  slider.max = BUDGET_STEPS.length - (serverBudget() === null ? 1 : 2);
  slider.value = BUDGET_STEPS.findIndex((step) => step === "" || step >= budget);
  slider.ariaValueText = budget === Infinity ? "No budget" : `A budget of ${budget}`;
}

function show() {
  byId("model").value = currentModel()?.id ?? "";
  byId("manner").value = chosenThinking().manner ?? serverManner();
  const budget = String(chosenThinking().budget ?? serverBudget() ?? "");
  if (byId("budget").value !== budget) byId("budget").value = budget;
  byId("budget").placeholder = serverBudget() ?? "∞";
  moveSlider();
  dispatchEvent(new Event("modelchange"));
}

function choose(choice, choices = chosenThinking()) {
  Object.assign(choices, choice);
  keep("controls", chosen);
  show();
}

function group(label, members) {
  const options = members.map(({ id }) => element("option", { value: id }, id));
  return options.length ? [element("optgroup", { label }, ...options)] : [];
}

export async function refreshModels(signal) {
  models = await getModels(signal);
  const [plain, presets] = [false, true].map((isPreset) => models.filter((model) => model.is_preset === isPreset));
  const [menu, ids] = [byId("model"), [...plain, ...presets].map(({ id }) => id)];
  if (String(ids) !== String([...menu.options].map((option) => option.value))) {
    menu.replaceChildren(...group("Models", plain), ...group("Presets", presets));
  }
  show();
}

export const requestFields = () => ({
  model: byId("model").value,
  // Send a budget only if the user chose one, since the server does not lower an explicit one to keep room for the answer.
  thinking_budget: chosenThinking().budget === undefined ? null : typedBudget(),
  pace_thinking: byId("manner").value.includes("paced"),
  stop_thinking_when_sure: byId("manner").value.includes("sure"),
});

byId("model").onchange = ({ target }) => choose({ model: target.value }, chosen);
byId("manner").onchange = ({ target }) => choose({ manner: target.value });
byId("budget").oninput = ({ target }) => choose({ budget: target.value });
byId("budget-slider").oninput = ({ target }) => choose({ budget: BUDGET_STEPS[target.value] });
