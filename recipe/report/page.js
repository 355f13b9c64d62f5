// A run's page. It follows curves.js.
"use strict";

const TIMES = { rollout: "playing", score: "scoring", update: "updating", val: "validating", test: "testing" };
const TIME_COLOURS = ["#3d5a80", "#98c1d9", "#e09f3e", "#b8bfc9", "#7d8597"];
const PHASES = { sft: "SFT", critic_warmup: "warm-up", rl: "RL" };
const LISTED = 200;
const ALL = "all";
const distinct = (values) => [...new Set(values)];
const currentRun = () => RUNS[byId("run").value];

function fill(select, options, chosen) {
  select.replaceChildren(...options.map(([value, label]) => new Option(label, value)));
  if (options.some(([value]) => String(value) === String(chosen))) select.value = chosen;
}

function number(value, signed = false) {
  if (value === undefined || value === null) return "–";
  return (signed && value > 0 ? "+" : "") + Number(value.toFixed(3));
}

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
  RUNS.forEach(({ name, credit }, index) => Object.entries(credit?.correlations ?? {}).forEach(([kind, correlation]) => {
    const [x, y] = [credit.points[kind], credit.points[`forked_${kind}`]];
    const title = `${credit.turns} turns' ${kind}s, ${credit.forks} forks each: correlation ${number(correlation)}`;
    const plot = addFigure(`${RUNS.length > 1 ? `${name}, ` : ""}${credit.policy.endsWith(".ckpt") ? `${credit.policy}, ` : ""}${title}`, "");
    byId("audits").append(plot.parentElement);
    const ends = [Math.min(...x, ...y), Math.max(...x, ...y)];
    const line = { x: ends, y: ends, mode: "lines", line: { color: "#b8bfc9", width: 1 }, hoverinfo: "skip" };
    const points = { x, y, mode: "markers", marker: { color: colour(index, 0.55) }, hoverinfo: "x+y" };
    draw(plot, [line, points], { xaxis: { title: { text: "the critic's" } }, yaxis: { title: { text: "forked" } } });
  }));
}

// Episodes

function outcomeOf(episode) {
  if (episode.end === "error") return "error";
  if (episode.success) return "success";
  return episode.end === "truncated" ? "cut short" : "no success";
}

const outcomeTag = (episode) => element("span", `outcome ${outcomeOf(episode).replace(" ", "-")}`, outcomeOf(episode));
const opening = (episode) => episode.turns[0]?.observation ?? "";
const unnumbered = () => (currentRun().phases.length ? "start" : "held out");
const epochName = (episode) => (episode.epoch < 0 ? unnumbered() : `${episode.epoch}, ${PHASES[episode.phase]}`);

// Full colour is the 95th percentile of the run's advantages, so that episodes compare.
function creditScale(run) {
  const sizes = run.episodes.flatMap((episode) => episode.turns.map((turn) => Math.abs(turn.advantage ?? 0)));
  const sorted = sizes.filter(Boolean).sort((a, b) => a - b);
  return sorted[Math.floor(0.95 * sorted.length)] ?? 1;
}

function creditColour(turn, strength) {
  if (!turn.advantage) return "";
  const share = Math.min(1, Math.abs(turn.advantage) / currentRun().scale);
  return colour(turn.advantage > 0 ? 0 : 1, strength * (0.1 + 0.9 * share));
}

function turnCard(turn) {
  const figure = (name, text) => element("span", "", element("small", "", `${name} `), element("b", "", text));
  const credited = "advantage" in turn;
  const answer = element(
    "div", "answer",
    element("small", "", "reply"), element("pre", "reply", turn.reply),
    "calls" in turn ? element("pre", "calls", element("small", "", "calls "), turn.calls) : null,
    "action" in turn ? element("pre", "", element("small", "", "action "), turn.action || "(none)") : null,
    element(
      "div", "numbers",
      figure("reward", number(turn.reward)),
      turn.kl_penalty && Math.abs(turn.kl_penalty) >= 0.001 ? figure("KL penalty", number(turn.kl_penalty)) : null,
      "value" in turn ? figure("value", number(turn.value)) : null,
      credited ? figure("advantage", number(turn.advantage, true)) : null,
    ),
  );
  Object.assign(answer.style, { background: creditColour(turn, 0.4), borderColor: creditColour(turn, 1) });
  const seen = element("div", "", element("small", "", `turn ${turn.number}: ${turn.results ? "tool results" : "observation"}`), element("pre", "observation", turn.observation));
  return element("div", "turn", seen, answer);
}

function showEpisode(place, episode, absent) {
  if (!episode) return place.replaceChildren(element("p", "note", absent));
  const where = [episode.env, episode.split, episode.epoch < 0 ? null : `epoch ${epochName(episode)}`].filter(Boolean);
  const head = element(
    "div", "head", element("h3", "", episode.task), outcomeTag(episode),
    ` · return ${number(episode.return)} · ${where.join(" · ")}`,
    episode.error ? element("pre", "", episode.error) : null,
  );
  place.replaceChildren(head, ...episode.turns.map(turnCard));
}

function listItem(episode) {
  const strip = element("span", "strip", ...episode.turns.map((turn) => {
    const cell = element("i");
    cell.style.background = creditColour(turn, 1);
    return cell;
  }));
  const facts = element("span", "", `return ${number(episode.return)} · ${episode.epoch < 0 ? unnumbered() : `epoch ${episode.epoch}`}`);
  const task = element("small", "", element("span", "task", episode.task), ` · ${opening(episode).slice(0, 100)}`);
  const item = element("button", "", element("span", "line", outcomeTag(episode), facts), task, strip);
  item.onclick = () => {
    for (const other of byId("list").children) other.setAttribute("aria-pressed", other === item);
    showEpisode(byId("episode"), episode);
  };
  return item;
}

function listEpisodes() {
  const [split, epoch, outcome, task] = ["split", "epoch", "outcome", "task"].map((id) => byId(id).value);
  const words = task.trim().toLowerCase();
  const found = currentRun().episodes.filter((episode) =>
    episode.split === split && [ALL, String(episode.epoch)].includes(epoch) && [ALL, outcomeOf(episode)].includes(outcome)
    && `${episode.task}\n${opening(episode)}`.toLowerCase().includes(words));
  byId("count").textContent = `${found.length} episodes${found.length > LISTED ? `, of which the latest ${LISTED} are listed` : ""}`;
  byId("list").replaceChildren(...found.slice(0, LISTED).map(listItem));
  if (found.length) byId("list").firstChild.click();
  else showEpisode(byId("episode"), null, "No episode matches.");
}

const epochOptions = (episodes) => [...new Map(episodes.map((episode) => [episode.epoch, epochName(episode)]))];

function chooseSplit() {
  const episodes = currentRun().episodes.filter((episode) => episode.split === byId("split").value);
  fill(byId("epoch"), [[ALL, ALL], ...epochOptions(episodes)], byId("epoch").value);
  fill(byId("outcome"), [ALL, ...distinct(episodes.map(outcomeOf)).sort()].map((name) => [name, name]), byId("outcome").value);
  listEpisodes();
}

// Before and after

function firstPlays(epoch) {
  const played = currentRun().episodes.filter((episode) => episode.split === "val" && String(episode.epoch) === epoch);
  return new Map(played.reverse().map((episode) => [episode.task, episode]));
}

function choosePair() {
  const [before, after] = ["pair-before", "pair-after"].map((id) => firstPlays(byId(id).value));
  const gain = (task) => after.get(task).return - before.get(task).return;
  const tasks = [...after.keys()].filter((task) => before.has(task)).sort((a, b) => gain(b) - gain(a));
  const label = (task) => `${number(before.get(task).return)} → ${number(after.get(task).return)}: ${task.slice(0, 60)}`;
  byId("pair").hidden = !byId("pair-after").length;
  fill(byId("pair-task"), tasks.map((task) => [task, label(task)]), byId("pair-task").value);
  showEpisode(byId("before"), before.get(byId("pair-task").value), "No validation task has been played twice yet.");
  showEpisode(byId("after"), after.get(byId("pair-task").value), "");
}

function chooseRun() {
  const run = currentRun();
  run.scale ??= creditScale(run);
  byId("sampling").textContent = run.note;
  const splits = ["train", "val", "test"].filter((split) => run.episodes.some((episode) => episode.split === split));
  fill(byId("split"), splits.map((split) => [split, split]), byId("split").value);
  chooseSplit();
  const validations = epochOptions(run.episodes.filter((episode) => episode.split === "val"));
  fill(byId("pair-before"), validations, validations.at(-1)?.[0]);
  fill(byId("pair-after"), validations, validations[0]?.[0]);
  choosePair();
}

fill(byId("run"), RUNS.map((run, index) => [index, run.name]));
byId("run").onchange = chooseRun;
byId("split").onchange = chooseSplit;
byId("epoch").onchange = byId("outcome").onchange = byId("task").oninput = listEpisodes;
byId("pair").onchange = choosePair;
byId("filters").onsubmit = (event) => event.preventDefault();
chooseRun();
drawCurves();
drawTime();
drawCredit();
