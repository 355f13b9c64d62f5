// A run's charts. It follows curves.js, and comes last.
"use strict";

const TIMES = {
  rollout: "playing", score: "scoring", update: "updating", val: "validating", test: "testing", train: "testing on training tasks",
};
const TIME_COLOURS = ["#3d5a80", "#98c1d9", "#e09f3e", "#b8bfc9", "#7d8597"];

function drawTime() {
  const plot = addFigure("Where the time went, in minutes", "wide");
  plot.style.height = `${40 + 26 * RUNS.length}px`;
  const parts = Object.entries(TIMES).filter(([part]) => RUNS.some((run) => run.seconds[part]));
  const traces = parts.map(([part, name], index) => ({
    type: "bar", orientation: "h", name, marker: { color: TIME_COLOURS[index] },
    y: RUNS.map((run) => asLabel(run.name)), x: RUNS.map((run) => run.seconds[part] / 60), hovertemplate: "%{x:.1f} min",
  }));
  const legend = element("div", "legend");
  plot.before(legend);
  parts.forEach(([, name], index) => addToLegend(name, TIME_COLOURS[index], "14px", legend));
  const yaxis = { type: "category", autorange: "reversed", showticklabels: RUNS.length > 1 };
  draw(plot, traces, { barmode: "stack", margin: { l: 8, r: 8, t: 4, b: 26 }, yaxis });
}

function drawCredit() {
  const rounded = (figure) => figure?.toFixed(2) ?? "–";
  RUNS.forEach(({ name, credit }, index) => credit?.kinds.forEach((kind) => {
    const [x, y] = [credit.points[kind], credit.points[`forked_${kind}`]];
    const [interval, ceiling] = [credit.intervals?.[kind], credit.ceilings?.[kind] ?? null];
    const title = `${credit.turns} turns' ${kind}s, ${credit.forks} forks each: correlation ${rounded(credit.correlations[kind])}`
      + (interval ? ` (${interval.map(rounded).join(" to ")})` : "") + (ceiling === null ? "" : `, ceiling ${rounded(ceiling)}`);
    const plot = addFigure(`${RUNS.length > 1 ? `${name}, ` : ""}${credit.policy.endsWith(".ckpt") ? `${credit.policy}, ` : ""}${title}`, "", "audits");
    const ends = [Math.min(...x, ...y), Math.max(...x, ...y)];
    const line = { x: ends, y: ends, mode: "lines", line: { color: "#b8bfc9", width: 1 }, hoverinfo: "skip" };
    const points = { x, y, mode: "markers", marker: { color: colour(index, 0.55) }, hoverinfo: "x+y" };
    const whose = kind === "value" ? "the critic's" : credit.estimator ?? "the estimator's";
    draw(plot, [line, points], { xaxis: { title: { text: asLabel(whose) } }, yaxis: { title: { text: "forked" } } });
  }));
}

drawCurves();
drawTime();
drawCredit();
startViewer();
