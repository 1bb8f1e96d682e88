// How far a thought has come, in the server's own figures.

import { count, element, tokens } from "./dom.js";

const budgetOf = (progress) => (progress.has_budget ? progress.thinking_budget : null);

export function describeProgress(progress) {
  const [used, budget] = [progress.thinking_tokens, budgetOf(progress)];
  return budget ? `${count(used)} of ${tokens(budget)}` : tokens(used);
}

export const newMeter = () => element("progress", { ariaLabel: "Thinking budget used" });

export function showProgress(meter, progress) {
  const budget = budgetOf(progress);
  Object.assign(meter, { hidden: !budget, max: budget || 1, value: progress.thinking_tokens });
}
