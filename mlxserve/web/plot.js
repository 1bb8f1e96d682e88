// A bar chart of the lengths of recent thoughts, with a line at each one's budget.

import { byId, count, drawing, tokens } from "./dom.js";

const LEFT_PX = 48; // room for the axis labels

const kindOf = ({ ended_by: cause }) => (["model", "sure"].includes(cause) ? cause : "cut");

function summary(thoughts) {
  if (!thoughts.length) return "Nothing has thought yet.";
  const ofKind = (kind) => thoughts.filter((thought) => kindOf(thought) === kind).map((thought) => thought.tokens);
  const [natural, sure] = [ofKind("model").sort((first, second) => first - second), ofKind("sure").length];
  const cut = `Cut short: ${ofKind("cut").length} of the last ${thoughts.length}.${sure ? ` Stopped when sure: ${sure}.` : ""}`;
  const most = natural[Math.ceil(0.9 * natural.length) - 1];
  const share = natural.length < 10 ? "The others" : "Nine in ten of the others";
  return natural.length ? `${cut} ${share} ended within ${tokens(most)}.` : cut;
}

// About four steps, each a power of two, that reach at least `highest`.
function axisFor(highest) {
  const step = 2 ** Math.ceil(Math.log2(highest / 4));
  return { step, top: Math.ceil(highest / step) * step };
}

function gridShapes({ step, top }, y, width) {
  const shapes = [];
  for (let level = 0; level <= top; level += step) {
    shapes.push(drawing("line", { class: "grid", x1: LEFT_PX, x2: width, y1: y(level), y2: y(level) }));
    shapes.push(drawing("text", { x: LEFT_PX - 8, y: y(level) + 4 }, count(level)));
  }
  return shapes;
}

function barShapes(thought, budget, x, slot, y) {
  const box = { x: x + slot * 0.15, width: slot * 0.7, y: y(thought.tokens), height: y(0) - y(thought.tokens) + 1, rx: 2 };
  const title = drawing("title", {}, `${tokens(thought.tokens)}, ended by ${thought.ended_by}`);
  const bar = drawing("rect", { ...box, class: kindOf(thought) }, title);
  if (budget === null) return [bar];
  return [bar, drawing("line", { class: "cap", x1: x, x2: x + slot, y1: y(budget), y2: y(budget) })];
}

function chartShapes(thoughts, { width, height }) {
  const longest = Math.max(4, ...thoughts.map((thought) => thought.tokens));
  // A budget far above every thought would flatten the bars, so it is left out.
  const budgets = thoughts.map(({ budget }) => (budget !== null && budget <= 4 * longest ? budget : null));
  const axis = axisFor(Math.max(longest, ...budgets));
  const y = (level) => height - 8 - ((height - 20) * level) / axis.top;
  const slot = (width - LEFT_PX) / Math.max(thoughts.length, 20);
  const bars = thoughts.flatMap((thought, index) => barShapes(thought, budgets[index], LEFT_PX + index * slot, slot, y));
  return [...gridShapes(axis, y, width), ...bars];
}

export function showPlot(thoughts) {
  const plot = byId("plot");
  byId("thoughts-summary").textContent = summary(thoughts);
  plot.toggleAttribute("hidden", !thoughts.length);
  byId("legend").hidden = !thoughts.length;
  plot.replaceChildren(...(thoughts.length ? chartShapes(thoughts, plot.getBoundingClientRect()) : []));
}
