// Finding what an agent did or saw, and marking it.
"use strict";

// Words and "quoted phrases" are plain text, and /patterns/ are regular expressions. A minus excludes.
function parseSearch(text) {
  const plain = (words) => words.replace(/[.*+?^${}()|[\]\\]/g, "\\$&").replace(/\s+/g, "\\s+");
  const parts = text.matchAll(/(-(?=[^\s\d]))?(?:"([^"]+)"|\/((?:\\.|[^/])+)\/(?=\s|$)|(\S+))/g);
  const terms = [...parts].map(([, minus, phrase, pattern, word]) => (
    { excludes: Boolean(minus), pattern: new RegExp(pattern ?? plain(phrase ?? word), "gim") }));
  const wanted = terms.filter((term) => !term.excludes).map((term) => term.pattern);
  return {
    accepts: (texts) => terms.every((term) => term.excludes !== texts.some((one) => one.search(term.pattern) >= 0)),
    places: (one) => wanted
      .flatMap((pattern) => [...one.matchAll(pattern)].map((found) => [found.index, found.index + found[0].length]))
      .filter(([start, end]) => end > start).sort((a, b) => a[0] - b[0]),
  };
}

const NO_SEARCH = parseSearch("");

function textsOf(episode) {
  const said = episode.turns.flatMap((turn) => [turn.observation, turn.reply, turn.calls, turn.action]);
  return episode.texts ??= [...said, episode.final_observation, episode.error, episode.verdict, episode.task].filter(Boolean);
}

function marked(text, search) {
  const nodes = [];
  let done = 0;
  for (const [start, end] of search.places(text)) {
    if (end <= done) continue;
    nodes.push(text.slice(done, Math.max(done, start)), element("mark", "", text.slice(Math.max(done, start), end)));
    done = end;
  }
  return [...nodes, text.slice(done)];
}

// The first match with what stands around it, or else the opening.
function snippet(episode, search) {
  const text = textsOf(episode).find((one) => search.places(one).length) ?? episode.turns[0]?.observation ?? "";
  const start = Math.max(0, (search.places(text)[0]?.[0] ?? 0) - 10);
  return marked((start ? "…" : "") + text.slice(start, start + 100), search);
}
