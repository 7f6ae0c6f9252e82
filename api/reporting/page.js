"use strict";
const byId = (id) => document.getElementById(id);
const charts = byId("charts");
const plots = charts.querySelectorAll("svg");
const { width: WIDTH, height: HEIGHT } = plots[0].viewBox.baseVal;
const MIN_DRAG_PIXELS = 4;
const MAX_TICKS = 10;
// The part of the step that is shown, as fractions of it.
let view = [0, 1];
let dragStart = null;

function show(from, to) {
  view = [from, to];
  for (const plot of plots) plot.setAttribute("viewBox", `${from * WIDTH} 0 ${(to - from) * WIDTH} ${HEIGHT}`);
  const seconds = Number(charts.dataset.seconds);
  const [scale, unit] = seconds >= 1 ? [1, "s"] : seconds >= 1e-3 ? [1e3, "ms"] : [1e6, "us"];
  const [first, last] = [from * seconds * scale, to * seconds * scale];
  const power = Math.floor(Math.log10((last - first) / MAX_TICKS));
  const step = [1, 2, 5, 10].map((n) => n * 10 ** power).find((n) => n * MAX_TICKS >= last - first);
  const labels = [];
  for (let index = Math.ceil(first / step); index * step < last; index++) {
    const label = document.createElement("span");
    label.textContent = `${(index * step).toFixed(Math.max(0, -power))} ${unit}`;
    label.style.left = `${(100 * (index * step - first)) / (last - first)}%`;
    labels.push(label);
  }
  byId("ticks").replaceChildren(...labels);
  for (const label of charts.querySelectorAll(".phase")) {
    const at = (label.dataset.at - from) / (to - from);
    label.hidden = at < 0 || at > 1;
    label.style.left = `${100 * at}%`;
  }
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

// A large model's text opens with hundreds of arguments or kernels, so start at the body.
function openAtBody(panel) {
  const start = /^(def forward\(| {4}%\S+ = )/m.exec(panel.textContent)?.index ?? 0;
  const lines = panel.textContent.slice(0, start).split("\n").length - 1;
  if (!panel.scrollTop && lines > 20) panel.scrollTop = lines * parseFloat(getComputedStyle(panel).lineHeight);
}

for (const pane of document.querySelectorAll(".pane")) {
  const tabs = pane.querySelectorAll("[role=tab]");
  for (const tab of tabs) {
    tab.addEventListener("click", () => {
      for (const other of tabs) other.setAttribute("aria-selected", other === tab);
      for (const panel of pane.querySelectorAll("pre")) panel.hidden = panel.id !== tab.getAttribute("aria-controls");
      openAtBody(pane.querySelector("pre:not([hidden])"));
    });
  }
  openAtBody(pane.querySelector("pre:not([hidden])"));
}
show(0, 1);
