// One episode, as cards of turns coloured by their credit.
"use strict";

const PHASES = { sft: "SFT", dagger: "DAgger", critic_warmup: "warm-up", rl: "RL" };
const RANKS = { most_blamed: "most blame", most_credited: "most credit" };
const MOST_HITS = 8;

const note = (text) => element("p", "note", text);
const idOf = (episode) => `${episode.split}.${episode.epoch}.${episode.line}`;

function number(value, signed = false) {
  if (value === undefined || value === null) return "–";
  return (signed && value > 0 ? "+" : "") + (Number(value.toFixed(3)) || Number(value.toPrecision(1)));
}

function button(className, onclick, ...children) {
  return Object.assign(element("button", className, ...children), { type: "button", onclick });
}

// A demonstration is not the agent's play, and where a judge is all that a run has, nothing defines success.
function outcomeOf(run, episode) {
  if (isDemonstration(episode)) return "demonstration";
  if (episode.end === "error") return "error";
  if (episode.success) return "success";
  if (episode.end === "truncated") return "cut short";
  return run.has_only_a_judge ? "finished" : "no success";
}

const outcomeTag = (run, episode) => element("span", `outcome ${outcomeOf(run, episode).replace(" ", "-")}`, outcomeOf(run, episode));
const unnumbered = (run) => (run.phases.length ? "start" : run.is_held_out ? "held out" : "not held out");
const epochName = (run, episode) => (episode.epoch < 0 ? unnumbered(run) : `${episode.epoch}, ${PHASES[episode.phase]}`);
// A demonstration from a file was never scored. An expert's was.
const isScored = (episode) => !isDemonstration(episode) || episode.success || episode.turns.some((turn) => turn.reward);
const returnOf = (episode) => (isScored(episode) ? `return ${number(episode.return)}` : "not scored");

function whyCutShort(run, episode) {
  const limit = episode.turns.at(-1)?.number === run.max_turns
    ? `the limit on turns (data.max_turns is ${run.max_turns})`
    : "a limit, such as the size of the context (data.max_context_tokens) or the environment's own limit on steps,";
  return `Cut short: it reached ${limit} before the task ended.${episode.unscored ? " It got no score, so it counts as a failure." : ""}`;
}

// Full colour is the 95th percentile of the run's advantages, so that episodes compare.
function creditScale(run) {
  const sizes = run.episodes.flatMap((episode) => episode.turns.map((turn) => Math.abs(turn.advantage ?? 0)));
  const sorted = sizes.filter(Boolean).sort((a, b) => a - b);
  return sorted[Math.floor(0.95 * sorted.length)] ?? 1;
}

function creditColour(run, turn, strength) {
  if (!turn.advantage) return "";
  const share = Math.min(1, Math.abs(turn.advantage) / (run.scale ??= creditScale(run)));
  return colour(turn.advantage > 0 ? 0 : 1, strength * (0.1 + 0.9 * share));
}

const figure = (name, text) => element("span", "", element("small", "", `${name} `), element("b", "", text));
const hitTurns = (episode, search) => distinct(search.hits(episode).map((hit) => hit.turn)).filter(Boolean);

function turnCard(run, episode, turn, search) {
  const text = (field) => marked(turn[field], field, search);
  const labelled = (name, ...nodes) => element("pre", name, element("small", "", `${name} `), ...nodes);
  const rank = RANKS[Object.keys(RANKS).find((name) => episode[name] === turn.number)];
  const answer = element(
    "div", "answer",
    rank ? element("b", "rank", rank) : null,
    element("small", "", "reply"), element("pre", "reply", ...text("reply")),
    "calls" in turn ? labelled("calls", ...text("calls")) : null,
    "action" in turn ? labelled("action", ...(turn.action ? text("action") : ["(none)"])) : null,
    "teacher_reply" in turn ? labelled("teacher", ...text("teacher_reply")) : null,
    element(
      "div", "numbers",
      isScored(episode) ? figure("reward", number(turn.reward)) : null,
      turn.kl_penalty && Math.abs(turn.kl_penalty) >= 0.001 ? figure("KL penalty", number(turn.kl_penalty)) : null,
      "value" in turn ? figure("value", number(turn.value)) : null,
      "advantage" in turn ? figure("advantage", number(turn.advantage, true)) : null,
    ),
  );
  Object.assign(answer.style, { background: creditColour(run, turn, 0.4), borderColor: creditColour(run, turn, 1) });
  const seen = element(
    "div", "", element("small", "", `turn ${turn.number}: ${turn.results ? "tool results" : "observation"}`),
    element("pre", "observation", ...text("observation")),
  );
  const card = element("div", "turn", seen, answer);
  card.dataset.turn = turn.number;
  return card;
}

function goToTurn(episode, turn) {
  go({ episode: idOf(episode), turn, at: "episodes" });
  scrollToPlace();
}

// A cell for each turn, which leads to it.
function strip(run, episode, search) {
  const hits = new Set(hitTurns(episode, search));
  const cells = episode.turns.map((turn) => {
    const cell = element("i", hits.has(turn.number) ? "hit" : "");
    cell.title = `turn ${turn.number}${"advantage" in turn ? `, advantage ${number(turn.advantage, true)}` : ""}`;
    cell.dataset.turn = turn.number;
    cell.style.background = creditColour(run, turn, 1);
    return cell;
  });
  const onclick = (event) => {
    if (!event.target.dataset.turn) return;
    event.stopPropagation();
    goToTurn(episode, event.target.dataset.turn);
  };
  return Object.assign(element("span", "strip", ...cells), { onclick });
}

// It stays on the screen, and leads to the turns that stand out.
function turnBar(run, episode, search) {
  const lead = (turn, text, className = "") => button(className, () => goToTurn(episode, turn), text);
  const ranks = Object.entries(RANKS).filter(([name]) => name in episode).map(([name, words]) => {
    const { advantage } = episode.turns.find((turn) => turn.number === episode[name]);
    return lead(episode[name], `${words}: turn ${episode[name]} (${number(advantage, true)})`, advantage > 0 ? "better" : "worse");
  });
  const hits = hitTurns(episode, search);
  const next = hits.find((turn) => turn > Number(state.get("turn"))) ?? hits[0];
  const leads = hits.length > MOST_HITS ? [lead(next, `next of ${hits.length}: turn ${next}`)] : hits.map((turn) => lead(turn, `turn ${turn}`));
  const found = hits.length ? element("span", "hits", "matches:", ...leads) : null;
  return element("div", "bar", strip(run, episode, search), element("div", "leads", ...ranks, found));
}

function episodeHead(run, episode, search) {
  const where = [episode.env, episode.split, episode.epoch < 0 ? null : `epoch ${epochName(run, episode)}`].filter(Boolean);
  const text = (field) => marked(episode[field], field, search);
  const cells = episode.row?.map(([name, cell]) => element("pre", "", ...marked(`${name}: ${cell}`, "row", search)));
  return element(
    "div", "head", element("h3", "", titleOf(run, episode)), outcomeTag(run, episode),
    ` · ${returnOf(episode)} · ${where.join(" · ")} · `, element("small", "", "task ", element("span", "task", ...text("task"))),
    episode.end === "truncated" ? note(whyCutShort(run, episode)) : null,
    episode.error ? element("pre", "", ...text("error")) : null,
    episode.parts ? element("div", "numbers parts", ...episode.parts.map(([name, value]) => figure(name, number(value)))) : null,
    episode.verdict ? element("pre", "verdict", element("small", "", "judge "), ...text("verdict")) : null,
    cells ? element("div", "row", element("small", "", "the task's row"), ...cells) : null,
  );
}

function turnCards(run, episode, search) {
  const cards = episode.turns.flatMap((turn, place) => {
    const gap = turn.number - 1 - (episode.turns[place - 1]?.number ?? 0);
    return [...(gap ? [note(`${gap} turn${gap > 1 ? "s are" : " is"} left out.`)] : []), turnCard(run, episode, turn, search)];
  });
  const last = episode.final_observation && element("pre", "", ...marked(episode.final_observation, "final_observation", search));
  return last ? [...cards, element("div", "ending", element("small", "", "last observation"), last)] : cards;
}
