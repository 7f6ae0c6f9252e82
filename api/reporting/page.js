"use strict";
const byId = (id) => document.getElementById(id);
const charts = byId("charts");
const plots = charts.querySelectorAll("svg");
const { width: WIDTH, height: HEIGHT } = plots[0].viewBox.baseVal;
const MIN_DRAG_PIXELS = 4;
const TICKS = 4;
// The part of the step that is shown, as fractions of it.
let view = [0, 1];
let dragStart = null;

function show(from, to) {
  view = [from, to];
  for (const plot of plots) plot.setAttribute("viewBox", `${from * WIDTH} 0 ${(to - from) * WIDTH} ${HEIGHT}`);
  const seconds = Number(charts.dataset.seconds);
  const [scale, unit] = seconds >= 1 ? [1, "s"] : seconds >= 1e-3 ? [1e3, "ms"] : [1e6, "us"];
  const step = ((to - from) * seconds * scale) / TICKS;
  const digits = Math.min(6, Math.max(0, 1 - Math.floor(Math.log10(step))));
  const labels = Array.from({ length: TICKS + 1 }, (_, index) => {
    const label = document.createElement("span");
    label.textContent = `${(from * seconds * scale + index * step).toFixed(digits)} ${unit}`;
    return label;
  });
  byId("ticks").replaceChildren(...labels);
  byId("reset").hidden = from === 0 && to === 1;
}

function fractionAt(x) {
  const box = plots[0].getBoundingClientRect();
  return view[0] + (view[1] - view[0]) * Math.min(1, Math.max(0, (x - box.left) / box.width));
}

function showTip(event) {
  const tip = byId("tip");
  tip.textContent = event.target.dataset?.tip ?? "";
  tip.hidden = !tip.textContent || dragStart !== null;
  tip.style.left = `${Math.max(0, Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 24))}px`;
  tip.style.top = `${event.clientY + 16}px`;
}

function showSelection(event) {
  const selection = byId("selection");
  selection.hidden = dragStart === null;
  selection.style.left = `${Math.min(dragStart, event.clientX) - charts.getBoundingClientRect().left}px`;
  selection.style.width = `${Math.abs(event.clientX - dragStart)}px`;
}

for (const plot of plots) plot.addEventListener("pointerdown", (event) => (dragStart = event.clientX));
addEventListener("pointermove", showTip);
addEventListener("pointermove", showSelection);
addEventListener("pointercancel", () => (dragStart = null));
addEventListener("pointerup", (event) => {
  if (dragStart !== null && Math.abs(event.clientX - dragStart) >= MIN_DRAG_PIXELS) {
    const [from, to] = [dragStart, event.clientX].map(fractionAt).sort((a, b) => a - b);
    if (from < to) show(from, to);
  }
  dragStart = null;
  showSelection(event);
});
byId("reset").addEventListener("click", () => show(0, 1));

for (const pane of document.querySelectorAll(".pane")) {
  const tabs = pane.querySelectorAll("[role=tab]");
  for (const tab of tabs) {
    tab.addEventListener("click", () => {
      for (const other of tabs) other.setAttribute("aria-selected", other === tab);
      for (const panel of pane.querySelectorAll("pre")) panel.hidden = panel.id !== tab.getAttribute("aria-controls");
    });
  }
}
show(0, 1);
