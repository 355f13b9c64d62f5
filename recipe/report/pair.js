// One validation task at two epochs. A tally counts all of a task's plays, of which the page may hold only some.
"use strict";

const epochOptions = (run, episodes) => [...new Map(episodes.map((episode) => [episode.epoch, epochName(run, episode)]))];
const percent = (share) => (share === undefined ? "–" : `${Math.round(100 * share)}%`);

function changeInWords(run, before, after) {
  const both = (words) => `${words(before)} → ${words(after)}`;
  if (run.has_only_a_judge) return `win rate ${both((tally) => percent(tally.win))}`;
  const successes = before.plays + after.plays > 2 ? `${both((tally) => `${tally.successes} of ${tally.plays}`)}, ` : "";
  return `${successes}return ${both((tally) => number(tally.return))}`;
}

function tallyInWords(run, { plays, successes, win, return: mean }, held) {
  const result = run.has_only_a_judge
    ? `${plays} plays, with a win rate of ${percent(win)}`
    : `${successes} of ${plays} plays succeeded, with a mean return of ${number(mean)}`;
  return `${result}.${held < plays ? ` This page holds ${held} of them.` : ""}`;
}

// Unless another is chosen, it shows the play that is nearest to the mean of all. Of two, it is the one further from `other`.
function sideCards(run, id, name, plays, other) {
  const [{ tally }, key] = [plays[0], `pair-${id}-play`];
  const distance = (play) => Math.abs(play.return - tally.return - (tally.return - other.return) / 1000);
  const chosen = plays.find((play) => String(play.play) === state.get(key)) ?? [...plays].sort((a, b) => distance(a) - distance(b))[0];
  const choices = plays.map((play) => Object.assign(
    button("", () => go({ [key]: play.play, at: "compare" }), `play ${play.play}: `, outcomeTag(run, play)),
    { ariaPressed: String(play === chosen) },
  ));
  const several = [element("p", "tally", tallyInWords(run, tally, plays.length)), element("div", "leads", ...choices)];
  const top = element("div", "side", element("h3", "", name), ...(tally.plays > 1 ? several : []));
  return [top, episodeHead(run, chosen, NO_SEARCH), ...turnCards(run, chosen, NO_SEARCH)];
}

function showPair(run) {
  const played = run.episodes.filter((episode) => episode.split === "val");
  const epochs = epochOptions(run, played);
  const earlier = fill("pair-before", epochs.slice(1).reverse(), run.end_of_sft);
  const later = fill("pair-after", epochs.filter(([epoch]) => earlier && epoch > Number(earlier)));
  const [before, after] = [earlier, later].map((epoch) => (
    grouped(played.filter((episode) => String(episode.epoch) === epoch), (episode) => episode.tally.task)));
  const tallies = (task) => [before, after].map((side) => side.get(task)[0].tally);
  const score = (tally) => (run.has_only_a_judge ? tally.win ?? 0 : tally.return);
  const gain = (task) => score(tallies(task)[1]) - score(tallies(task)[0]);
  const tasks = [...after.keys()].filter((task) => before.has(task)).sort((a, b) => gain(b) - gain(a));
  const named = (task) => after.get(task).find((play) => play.turns.length) ?? after.get(task)[0];
  const task = fill("pair-task", tasks.map((one) => [one, `${changeInWords(run, ...tallies(one))}: ${titleOf(run, named(one))}`]));
  byId("pair").hidden = !later;
  byId("no-pair").hidden = Boolean(tasks.length);
  byId("some-pairs").hidden = !(tasks.length && run.is_sample);
  for (const [id, name, side, other] of [["before", "Before", before, after], ["after", "After", after, before]]) {
    const cards = tasks.length ? sideCards(run, id, name, side.get(task), other.get(task)[0].tally) : [];
    cards.forEach((card, row) => { card.style.gridRow = row + 1; });
    byId(id).replaceChildren(...cards);
  }
}

function startPair() {
  byId("pair").onchange = () => go({
    ...Object.fromEntries(["pair-task", "pair-before", "pair-after"].map((id) => [id, byId(id).value])),
    "pair-before-play": null, "pair-after-play": null, at: "compare",
  });
}
