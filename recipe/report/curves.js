// Text from models and environments enters the page only through `element`, as text nodes.
"use strict";

const RUNS = JSON.parse(document.getElementById("data").textContent);
const COLOURS = ["31,111,196", "217,102,15", "23,140,80", "160,70,170", "200,50,70", "20,150,165", "140,110,40", "90,100,115"];
const PHASE_SHADES = { SFT: "rgba(240,190,60,.18)", DAgger: "rgba(70,180,120,.16)", "warm-up": "rgba(120,130,150,.14)", RL: "rgba(0,0,0,0)" };
const CHARTS = {
  "val/return": "Validation return",
  "val/success": "Validation success",
  "val/win_rate": "Win rate against the start of RL",
  "val/judge_order_disagreement": "Share of verdicts that change with the order",
  "train/judge_length_correlation": "Correlation of the judge's score with length",
  "train/judge_agreement": "Share of pairs that judge and reward rank alike",
  "train/return": "Training return",
  "train/success": "Training success",
  "kl/reference": "KL from the reference, nats a turn",
  "policy/entropy": "Entropy, nats a token",
  "policy/clip_fraction": "Clip fraction",
  "critic/explained_return": "Critic's explained return",
  "critic/explained_variance": "Critic's explained variance",
  "sft/loss": "SFT loss",
  "dagger/loss": "DAgger loss",
  "dagger/agreement": "Share of turns that agree with the teacher",
  "kl/teacher": "KL to the teacher, nats a turn",
  "train/turns": "Turns an episode",
};

const byId = (id) => document.getElementById(id);
const colour = (index, opacity = 1) => `rgba(${COLOURS[index % COLOURS.length]},${opacity})`;
const dash = (index) => ["solid", "dash", "dot"][Math.floor(index / COLOURS.length) % 3];

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children.filter((child) => child !== null));
  return node;
}

function addFigure(title, className, grid = "charts") {
  const plot = element("div", "plot");
  byId(grid).append(element("figure", className, element("figcaption", "", title), plot));
  return plot;
}

function draw(plot, traces, layout) {
  const axis = { gridcolor: "#e9ecf0", zerolinecolor: "#c6ccd6", fixedrange: true, automargin: true };
  const whole = { margin: { l: 44, r: 8, t: 18, b: 26 }, font: { size: 11 }, showlegend: false, ...layout };
  whole.xaxis = { ...axis, ...layout.xaxis };
  whole.yaxis = { ...axis, ...layout.yaxis };
  Plotly.newPlot(plot, traces, whole, { displayModeBar: false, responsive: true });
}

// Plotly reads some tags in labels.
const asLabel = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;");

function curveTraces(run, index, metric) {
  const points = run.curves[metric] ?? [];
  const column = (place, from = points) => from.map((point) => point[place]);
  const line = {
    x: column(0), y: column(1), name: asLabel(run.name), meta: index,
    mode: points.length > 30 ? "lines" : "lines+markers",
    line: { color: colour(index), width: 1.6, dash: dash(index) }, marker: { size: 5 },
    cliponaxis: false, hovertemplate: `epoch %{x}: %{y}${RUNS.length > 1 ? "" : "<extra></extra>"}`,
  };
  const ranged = points.filter((point) => point.length > 2);
  if (ranged.length === 1) {
    const reach = (end) => points.map((point) => (point.length > 2 ? Math.abs(point[end] - point[1]) : null));
    line.error_y = { array: reach(3), arrayminus: reach(2), color: colour(index), thickness: 1 };
  }
  if (ranged.length < 2) return [line];
  const band = {
    x: [...column(0, ranged), ...column(0, ranged).reverse()],
    y: [...column(2, ranged), ...column(3, ranged).reverse()],
    mode: "none", fill: "toself", fillcolor: colour(index, Math.min(0.15, 0.4 / RUNS.length)), hoverinfo: "skip", meta: index,
  };
  return [band, line];
}

// Each split's success is followed by its pass@k.
function chartsOfRuns() {
  const metrics = new Set(RUNS.flatMap((run) => Object.keys(run.curves)));
  const passes = [...metrics].filter((metric) => /^\w+\/pass@\d+$/.test(metric)).sort((a, b) => a.split("@")[1] - b.split("@")[1]);
  return Object.entries(CHARTS).flatMap(([metric, title]) => {
    const own = passes.filter((one) => one.replace(/pass@\d+/, "success") === metric);
    return [[metric, title], ...own.map((one) => [one, title.replace("success", one.split("/")[1])])];
  });
}

function partTraces(run, index, part) {
  const [[training], [validation]] = ["train", "val"].map((split) => curveTraces(run, index, `${split}/${part}`));
  const named = (trace, split) => ({ ...trace, hovertemplate: `${split}, ${trace.hovertemplate}` });
  const faint = { opacity: 0.45, line: { ...training.line, width: 1 }, marker: { size: 4, symbol: "circle-open" } };
  return [named({ ...training, ...faint }, "training"), named(validation, "validation")];
}

function drawCurves() {
  const phases = RUNS[0].phases;
  const last = Math.max(0, ...RUNS.map((run) => run.phases.at(-1)?.[2] ?? 0));
  if (RUNS.length > 1) {
    byId("shading").textContent = `The shaded phases are those of ${RUNS[0].name}. Click a name to hide or show it.`;
    RUNS.forEach((run, index) => makeSwitch(addToLegend(run.name, swatchOf(index)), index));
  }
  phases.filter(([name]) => name !== "RL").forEach(([name]) => addToLegend(name, PHASE_SHADES[name], "14px"));
  const shapes = phases.map(([name, first, end]) => ({
    type: "rect", x0: first - 0.5, x1: end + 0.5, yref: "paper", y0: 0, y1: 1,
    fillcolor: PHASE_SHADES[name], line: { width: 0 }, layer: "below",
  }));
  const annotations = phases.filter(([, first, end]) => (end - first + 1) / (last + 2) > 0.15).map(([text, first, end]) => ({
    text, x: (first + end) / 2, yref: "paper", y: 1, yanchor: "bottom", showarrow: false, font: { color: "#5c6675" },
  }));
  const margin = Math.max(0.5, last / 50);
  // All figures take their places in the grid first, since Plotly measures them.
  const figures = chartsOfRuns()
    .filter(([metric]) => RUNS.some((run) => run.curves[metric]?.length))
    .map(([metric, title]) => [metric, addFigure(title)]);
  const parts = [...new Set(RUNS.flatMap((run) => run.parts ?? []))].map((part) => [part, addFigure(part, "", "parts")]);
  const xaxis = { range: [-1 - margin, last + margin], zeroline: false, dtick: last < 8 ? 1 : undefined };
  for (const [metric, plot] of figures) {
    const yaxis = /success|win_rate|pass@/.test(metric) ? { tickformat: ".0%", hoverformat: ".1%" } : {};
    if (/clip_fraction|entropy|loss|turns|success|pass@/.test(metric)) yaxis.rangemode = "tozero";
    draw(plot, RUNS.flatMap((run, index) => curveTraces(run, index, metric)), { shapes, annotations, xaxis, yaxis });
  }
  for (const [part, plot] of parts) {
    draw(plot, RUNS.flatMap((run, index) => partTraces(run, index, part)), { shapes, annotations, xaxis });
  }
}

function swatchOf(index) {
  const stroke = { dash: 7, dot: 3 }[dash(index)];
  return stroke ? `repeating-linear-gradient(90deg, ${colour(index)} 0 ${stroke}px, #fff 0 ${stroke + 3}px)` : colour(index);
}

function addToLegend(name, background, height = "", legend = byId("legend")) {
  const swatch = element("i");
  Object.assign(swatch.style, { background, height, marginBottom: height && "-2px" });
  return legend.appendChild(element("span", "", swatch, name));
}

function makeSwitch(entry, index) {
  const button = element("button", "", ...entry.childNodes);
  entry.append(button);
  button.ariaPressed = "true";
  button.onclick = () => {
    const visible = button.ariaPressed === "false";
    button.ariaPressed = String(visible);
    for (const plot of document.querySelectorAll(".plot")) {
      const own = plot.data.flatMap((trace, place) => (trace.meta === index ? [place] : []));
      if (own.length) Plotly.restyle(plot, { visible }, own);
    }
  };
}
