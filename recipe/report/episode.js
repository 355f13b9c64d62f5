// One episode, as cards of turns coloured by their credit.
"use strict";

const PHASES = { sft: "SFT", dagger: "DAgger", critic_warmup: "warm-up", rl: "RL" };

function number(value, signed = false) {
  if (value === undefined || value === null) return "–";
  return (signed && value > 0 ? "+" : "") + Number(value.toFixed(3));
}

function outcomeOf(episode) {
  if (episode.end === "error") return "error";
  if (episode.success) return "success";
  return episode.end === "truncated" ? "cut short" : "no success";
}

const outcomeTag = (episode) => element("span", `outcome ${outcomeOf(episode).replace(" ", "-")}`, outcomeOf(episode));
const unnumbered = (run) => (run.phases.length ? "start" : run.is_held_out ? "held out" : "not held out");
const epochName = (run, episode) => (episode.epoch < 0 ? unnumbered(run) : `${episode.epoch}, ${PHASES[episode.phase]}`);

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

function turnCard(run, episode, turn, search) {
  const figure = (name, text) => element("span", "", element("small", "", `${name} `), element("b", "", text));
  const labelled = (name, text) => element("pre", name, element("small", "", `${name} `), ...marked(text, search));
  const rank = { [episode.most_credited]: "most credit", [episode.least_credited]: "least credit" }[turn.number];
  const answer = element(
    "div", "answer",
    rank ? element("b", "rank", rank) : null,
    element("small", "", "reply"), element("pre", "reply", ...marked(turn.reply, search)),
    "calls" in turn ? labelled("calls", turn.calls) : null,
    "action" in turn ? labelled("action", turn.action || "(none)") : null,
    "teacher_reply" in turn ? labelled("teacher", turn.teacher_reply) : null,
    element(
      "div", "numbers",
      figure("reward", number(turn.reward)),
      turn.kl_penalty && Math.abs(turn.kl_penalty) >= 0.001 ? figure("KL penalty", number(turn.kl_penalty)) : null,
      "value" in turn ? figure("value", number(turn.value)) : null,
      "advantage" in turn ? figure("advantage", number(turn.advantage, true)) : null,
    ),
  );
  Object.assign(answer.style, { background: creditColour(run, turn, 0.4), borderColor: creditColour(run, turn, 1) });
  const seen = element(
    "div", "", element("small", "", `turn ${turn.number}: ${turn.results ? "tool results" : "observation"}`),
    element("pre", "observation", ...marked(turn.observation, search)),
  );
  return element("div", "turn", seen, answer);
}

function episodeCards(run, episode, search) {
  const where = [episode.env, episode.split, episode.epoch < 0 ? null : `epoch ${epochName(run, episode)}`].filter(Boolean);
  const head = element(
    "div", "head", element("h3", "", ...marked(episode.task, search)), outcomeTag(episode),
    ` · return ${number(episode.return)} · ${where.join(" · ")}`,
    episode.error ? element("pre", "", ...marked(episode.error, search)) : null,
    episode.verdict ? element("pre", "verdict", element("small", "", "judge "), ...marked(episode.verdict, search)) : null,
  );
  const ending = episode.final_observation && element(
    "div", "ending", element("small", "", "last observation"), element("pre", "", ...marked(episode.final_observation, search)));
  return [head, ...episode.turns.map((turn) => turnCard(run, episode, turn, search)), ending].filter(Boolean);
}
