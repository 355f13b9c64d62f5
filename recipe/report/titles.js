// An episode's title: its prompt, less what most prompts share.
"use strict";

const TITLE = 80;
const distinct = (values) => [...new Set(values)];
const squeezed = (text) => text.replace(/\s+/g, " ").trim();
const isDemonstration = (episode) => episode.phase === "sft" && episode.split === "train" && episode.epoch >= 0;

// A board, drawn in rows of symbols, cannot be read in one line.
function openingOf(episode) {
  const lines = (episode.turns[0]?.observation ?? "").split("\n");
  const drawn = lines.filter((line) => line.replace(/[^\p{L}\p{N}]/gu, "").length < line.trim().length / 2);
  const board = new Set([...grouped(drawn, (line) => line.length).values()].filter((rows) => rows.length > 2).flat());
  return lines.filter((line) => !board.has(line)).join("\n").trim();
}

function grouped(items, keyOf) {
  const groups = new Map();
  for (const item of items) (groups.get(keyOf(item)) ?? groups.set(keyOf(item), []).get(keyOf(item))).push(item);
  return groups;
}

// The items that more than half of the lists hold, and at least two.
function sharedBy(lists) {
  const counts = new Map();
  for (const item of lists.flatMap(distinct)) counts.set(item, (counts.get(item) ?? 0) + 1);
  return new Set([...counts].filter(([, count]) => count > Math.max(1, lists.length / 2)).map(([item]) => item));
}

// A long opening loses the lines, and then the first words, that most of the others have too.
function shortened(openings) {
  const lines = openings.map((opening) => opening.split("\n"));
  const usual = sharedBy(lines);
  const words = lines.map((own) => squeezed(own.filter((line) => !usual.has(line)).join(" ")).split(" "));
  const starts = words.map(() => 0);
  for (let place = 0, alike = [...words.keys()]; alike.length; place += 1) {
    const next = sharedBy(words.map((own, index) => (starts[index] === place ? own.slice(place, place + 1) : [])));
    alike = alike.filter((index) => next.has(words[index][place]));
    for (const index of alike) starts[index] += 1;
  }
  return new Map(openings.map((opening, index) => {
    const [whole, own] = [squeezed(opening), words[index].join(" ")];
    if (whole.length <= TITLE || !own) return [opening, whole];
    const start = own.length <= TITLE ? 0 : Math.max(0, starts[index] - 3);
    return [opening, (start ? "… " : "") + words[index].slice(start).join(" ")];
  }));
}

// Where tasks would have one title, their rows or their names tell them apart.
function giveTitles(episodes) {
  const openings = episodes.map(openingOf);
  const short = shortened(distinct(openings).filter(Boolean));
  const titles = new Map(episodes.map((episode, place) => [episode, short.get(openings[place]) ?? ""]));
  const cut = (text, most) => (text.length > most ? `${text.slice(0, most).replace(/[\ud800-\udbff]$/, "")}…` : text);
  const alike = grouped(episodes, (episode) => cut(titles.get(episode), 2 * TITLE));
  const cellsOf = (episode) => (episode.row ?? []).map(([name, text]) => `${name}: ${squeezed(text)}`);
  for (const [title, own] of alike) {
    const tasks = new Map(own.filter((episode) => !isDemonstration(episode)).map((episode) => [episode.task, episode]));
    const cells = [...tasks.values()].filter((episode) => episode.row).map(cellsOf);
    const usual = new Set(cells.length > 1 ? cells[0].filter((cell) => cells.every((others) => others.includes(cell))) : []);
    for (const episode of own) {
      const mark = cellsOf(episode).filter((cell) => !usual.has(cell)).join(", ") || `Task ${episode.task}`;
      episode.title = [tasks.size > 1 || !title ? cut(mark, TITLE) : "", title].filter(Boolean).join(" · ");
    }
  }
}

function titleOf(run, episode) {
  if (episode.title === undefined) grouped(run.episodes, (one) => one.env).forEach(giveTitles);
  return episode.title;
}
