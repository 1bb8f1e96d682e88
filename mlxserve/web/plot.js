// Recent thoughts against their budgets.

import { byId, count, drawing, tokens } from "./dom.js";

function summary(thoughts) {
  if (!thoughts.length) return "Nothing has thought yet.";
  const natural = thoughts.filter((thought) => thought.ended_by === "model").map((thought) => thought.tokens);
  natural.sort((first, second) => first - second);
  const cut = `Cut short: ${thoughts.length - natural.length} of the last ${thoughts.length}.`;
  const most = natural[Math.ceil(0.9 * natural.length) - 1];
  const share = natural.length < 10 ? "The others" : "Nine in ten of the others";
  return natural.length ? `${cut} ${share} ended within ${tokens(most)}.` : cut;
}

export function showPlot(thoughts) {
  const plot = byId("plot");
  byId("thoughts-summary").textContent = summary(thoughts);
  plot.toggleAttribute("hidden", !thoughts.length);
  byId("legend").hidden = !thoughts.length;
  const { width, height } = plot.getBoundingClientRect();
  const longest = Math.max(4, ...thoughts.map((thought) => thought.tokens));
  // A budget far above every thought would flatten the bars, so it is left out.
  const shownBudget = (thought) => (thought.budget !== null && thought.budget <= 4 * longest ? thought.budget : null);
  const highest = Math.max(longest, ...thoughts.map(shownBudget));
  const step = 2 ** Math.ceil(Math.log2(highest / 4));
  const top = Math.ceil(highest / step) * step;
  const [left, y] = [48, (level) => height - 8 - ((height - 20) * level) / top];
  const slot = (width - left) / Math.max(thoughts.length, 20);
  const shapes = [];
  for (let level = 0; level <= top; level += step) {
    shapes.push(drawing("line", { class: "grid", x1: left, x2: width, y1: y(level), y2: y(level) }));
    shapes.push(drawing("text", { x: left - 8, y: y(level) + 4 }, count(level)));
  }
  thoughts.forEach((thought, index) => {
    const [x, budget] = [left + index * slot, shownBudget(thought)];
    const bar = { x: x + slot * 0.15, width: slot * 0.7, y: y(thought.tokens), height: y(0) - y(thought.tokens) + 1, rx: 2 };
    const title = drawing("title", {}, `${tokens(thought.tokens)}, ended by ${thought.ended_by}`);
    shapes.push(drawing("rect", { ...bar, class: thought.ended_by === "model" ? "model" : "cut" }, title));
    if (budget !== null) shapes.push(drawing("line", { class: "cap", x1: x, x2: x + slot, y1: y(budget), y2: y(budget) }));
  });
  plot.replaceChildren(...(thoughts.length ? shapes : []));
}
