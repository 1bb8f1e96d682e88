// The model, the budget and pacing. Each follows the server until the user changes it.

import { byId, element } from "./dom.js";
import { getModels } from "./server.js";

const BUDGET_STEPS = [0, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, ""];

const chosen = JSON.parse(sessionStorage.controls ?? "{}");
let models = [];

// A chosen model that the server no longer has gives way to the default, which is listed first.
export const currentModel = () => models.find(({ id }) => id === chosen.model) ?? models[0];

function serverBudget() {
  const limits = [currentModel()?.thinking_budget, currentModel()?.max_thinking_budget].filter(Number.isInteger);
  return limits.length ? Math.min(...limits) : null;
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
  byId("pace").checked = chosen.pace ?? currentModel()?.pace_thinking ?? false;
  const budget = String(chosen.budget ?? serverBudget() ?? "");
  if (byId("budget").value !== budget) byId("budget").value = budget;
  byId("budget").placeholder = serverBudget() ?? "none";
  moveSlider();
  dispatchEvent(new Event("modelchange"));
}

function choose(choice) {
  sessionStorage.controls = JSON.stringify(Object.assign(chosen, choice));
  show();
}

export async function refreshModels(signal) {
  models = await getModels(signal);
  const [menu, ids] = [byId("model"), models.map(({ id }) => id)];
  if (String(ids) !== String([...menu.options].map((option) => option.value))) {
    menu.replaceChildren(...ids.map((id) => element("option", { value: id }, id)));
  }
  show();
}

export const requestFields = () => ({
  model: byId("model").value,
  // Send a budget only if the user chose one, since the server does not lower an explicit one to keep room for the answer.
  thinking_budget: chosen.budget === undefined ? null : typedBudget(),
  pace_thinking: byId("pace").checked,
});

byId("model").onchange = ({ target }) => choose({ model: target.value });
byId("pace").onchange = ({ target }) => choose({ pace: target.checked });
byId("budget").oninput = ({ target }) => choose({ budget: target.value });
byId("budget-slider").oninput = ({ target }) => choose({ budget: BUDGET_STEPS[target.value] });
