// Finding what an agent did or saw, and marking it.
"use strict";

// The fields that each choice of "in" covers. With no choice, all are searched.
const SCOPES = { wrote: ["reply", "calls", "action"], saw: ["observation", "final_observation"] };
const TURN_TEXTS = ["observation", "reply", "calls", "action", "teacher_reply"];

// A space ends a term, but not inside quotes or brackets, nor after JSON's colons and commas.
function lengthOfTerm(text) {
  let [depth, isQuoted] = [0, false];
  for (const { 0: token, index } of text.matchAll(/\\.|["()[\]{}]|\s+/g)) {
    if (token === '"') isQuoted = !isQuoted;
    else if (isQuoted) continue;
    else if ("([{".includes(token)) depth += 1;
    else if (")]}".includes(token)) depth = Math.max(0, depth - 1);
    else if (!token.trim() && !depth && !/".*[:,]$/.test(text.slice(0, index))) return index;
  }
  return text.length;
}

// In code, the spaces around punctuation may differ.
function patternOf(term) {
  const isPhrase = term.startsWith('"') && !/^"[^"]*"\s*[:,]/.test(term) && /"$|^"[^"]*$/.test(term);
  const text = (isPhrase && term.replace(/^"|"$/g, "").trim()) || term;
  const pieces = /["{[(]/.test(text) ? text.split(/\s*([{}[\]():,=])\s*/).filter(Boolean) : [text];
  return pieces.map((piece) => piece.replace(/[.*+?^${}()|[\]\\]/g, "\\$&").replace(/\s+/g, "\\s+")).join("\\s*");
}

// Words, "quoted phrases" and pasted code are plain text, and /patterns/ are regular expressions. A minus excludes.
function termsOf(typed) {
  const terms = [];
  for (let rest = typed.trim(); rest; rest = rest.trim()) {
    const excludes = /^-[^\s\d]/.test(rest);
    rest = rest.slice(Number(excludes));
    const pattern = rest.match(/^\/((?:\\.|[^/])+)\/(?=\s|$)/);
    const term = pattern?.[0] ?? rest.slice(0, lengthOfTerm(rest));
    terms.push({ excludes, pattern: new RegExp(pattern?.[1] ?? patternOf(term), "gim") });
    rest = rest.slice(term.length);
  }
  return terms;
}

function parseSearch(typed, scope) {
  const terms = termsOf(typed);
  const wanted = terms.filter((term) => !term.excludes).map((term) => term.pattern);
  const covers = (field) => SCOPES[scope]?.includes(field) ?? true;
  const holds = ({ field, text }, pattern) => covers(field) && text.search(pattern) >= 0;
  return {
    accepts: (episode) => terms.every((term) => term.excludes !== textsOf(episode).some((one) => holds(one, term.pattern))),
    hits: (episode) => textsOf(episode).filter((one) => wanted.some((pattern) => holds(one, pattern))),
    places: (text, field) => (covers(field) ? wanted : [])
      .flatMap((pattern) => [...text.matchAll(pattern)].map((found) => [found.index, found.index + found[0].length]))
      .filter(([start, end]) => end > start).sort((a, b) => a[0] - b[0]),
  };
}

const NO_SEARCH = parseSearch("");

function textsOf(episode) {
  return episode.texts ??= [
    ...episode.turns.flatMap((turn) => TURN_TEXTS.map((field) => ({ field, text: turn[field], turn: turn.number }))),
    ...["final_observation", "error", "verdict", "task"].map((field) => ({ field, text: episode[field] })),
    ...(episode.row ?? []).map(([name, text]) => ({ field: "row", text: `${name}: ${text}` })),
  ].filter((one) => one.text);
}

function marked(text, field, search) {
  const nodes = [];
  let done = 0;
  for (const [start, end] of search.places(text, field)) {
    if (end <= done) continue;
    nodes.push(text.slice(done, Math.max(done, start)), element("mark", "", text.slice(Math.max(done, start), end)));
    done = end;
  }
  return [...nodes, text.slice(done)];
}

// The first match, with what stands around it.
function snippet(episode, search) {
  const [hit] = search.hits(episode);
  if (!hit) return null;
  const start = Math.max(0, (search.places(hit.text, hit.field)[0]?.[0] ?? 0) - 10);
  const text = (start ? "…" : "") + hit.text.slice(start, start + 100);
  return element("small", "snippet", hit.turn ? `turn ${hit.turn}: ` : "", ...marked(text, hit.field, search));
}
