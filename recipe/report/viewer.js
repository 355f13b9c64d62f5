// The list of episodes and the pair. The address holds their whole state, and `show` draws what it says.
"use strict";

const PAGE = 200;
const ALL = "all";
const FILTERS = ["split", "epoch", "outcome", "search"];
const PAIR = ["pair-task", "pair-before", "pair-after"];
const distinct = (values) => [...new Set(values)];
const counted = (count) => count.toLocaleString("en");
const idOf = (episode) => `${episode.split}.${episode.epoch}.${episode.line}`;
const address = () => new URLSearchParams(location.hash.includes("=") ? location.hash.slice(1) : "");
const note = (text) => element("p", "note", text);

function go(changes, how = "pushState") {
  const state = address();
  for (const [name, value] of Object.entries(changes)) {
    if (value === null || value === "") state.delete(name);
    else state.set(name, value);
  }
  history[how](null, "", `#${state}`);
  show();
}

// Returns the chosen value, which is `usual` or the first if the address names none of the options.
function fill(id, options, usual) {
  const select = byId(id);
  select.replaceChildren(...options.map(([value, label]) => new Option(label, value)));
  const offered = [address().get(id), String(usual)].find((one) => options.some(([value]) => String(value) === one));
  if (offered !== undefined) select.value = offered;
  return select.value;
}

const epochOptions = (run, episodes) => [...new Map(episodes.map((episode) => [episode.epoch, epochName(run, episode)]))];
const withAll = (names) => [ALL, ...distinct(names).sort()].map((name) => [name, name]);

function listItem(run, episode, search, isChosen) {
  const strip = element("span", "strip", ...episode.turns.map((turn) => {
    const cell = element("i");
    cell.style.background = creditColour(run, turn, 1);
    return cell;
  }));
  const when = episode.epoch < 0 ? unnumbered(run) : `epoch ${episode.epoch}`;
  const facts = element("span", "", `return ${number(episode.return)} · ${episode.split}, ${when}`);
  const task = element("small", "", element("span", "task", episode.task), " · ", ...snippet(episode, search));
  const item = element("button", "", element("span", "line", outcomeTag(episode), facts), task, strip);
  item.ariaPressed = String(isChosen);
  item.onclick = () => go({ episode: idOf(episode) });
  return item;
}

function filtered(run, search) {
  const split = fill("split", withAll(run.episodes.map((episode) => episode.split)));
  const ofSplit = run.episodes.filter((episode) => [ALL, episode.split].includes(split));
  const epoch = fill("epoch", [[ALL, ALL], ...epochOptions(run, ofSplit)]);
  const outcome = fill("outcome", withAll(ofSplit.map(outcomeOf)));
  return ofSplit.filter((episode) =>
    [ALL, String(episode.epoch)].includes(epoch) && [ALL, outcomeOf(episode)].includes(outcome) && search.accepts(textsOf(episode)));
}

function showList(run) {
  const [typed, linked, list] = [address().get("search") ?? "", address().get("episode"), byId("list")];
  if (byId("search").value !== typed) byId("search").value = typed;
  let [search, fault] = [{ ...NO_SEARCH, accepts: () => false }, null];
  try {
    search = parseSearch(typed);
  } catch (error) {
    fault = error.message;
  }
  const found = filtered(run, search);
  const place = linked ? found.findIndex((episode) => idOf(episode) === linked) : 0;
  const first = Math.max(0, place - (place % PAGE));
  const whole = `${run.is_sample ? "a sample of " : ""}${counted(run.episodes.length)} episodes`;
  byId("count").textContent = fault ?? `${counted(found.length)} of ${whole}`;
  byId("pages").hidden = found.length <= PAGE;
  byId("range").textContent = `${counted(first + 1)} to ${counted(Math.min(found.length, first + PAGE))}`;
  for (const [id, target] of [["previous", found[first - PAGE]], ["next", found[first + PAGE]]]) {
    Object.assign(byId(id), { disabled: !target, onclick: () => go({ episode: idOf(target) }) });
  }
  const [scrolled, hadFocus] = [list.scrollTop, list.contains(document.activeElement)];
  list.replaceChildren(...found.slice(first, first + PAGE).map((one) => listItem(run, one, search, one === found[place])));
  list.scrollTop = scrolled;
  const item = list.children[place - first];
  if (item) reveal(item, list);
  if (item && hadFocus) item.focus({ preventScroll: true });
  const absent = found.length ? "The episode that this link names is not in this page." : "No episode matches.";
  byId("episode").replaceChildren(...(found[place] ? episodeCards(run, found[place], search) : [note(absent)]));
  for (const box of byId("episode").querySelectorAll("pre:has(mark)")) reveal(box.querySelector("mark"), box);
}

// Scrolls the box alone, where scrollIntoView would move the page too.
function reveal(inner, box) {
  const [own, outer] = [inner.getBoundingClientRect(), box.getBoundingClientRect()];
  if (own.top < outer.top || own.bottom > outer.bottom) box.scrollTop += own.top - outer.top;
}

function showPair(run) {
  const played = run.episodes.filter((episode) => episode.split === "val");
  const epochs = epochOptions(run, played);
  const earlier = fill("pair-before", epochs.slice(1).reverse(), run.end_of_sft);
  const later = fill("pair-after", epochs.filter(([epoch]) => earlier && epoch > Number(earlier)));
  const [before, after] = [earlier, later].map((epoch) => (
    new Map(played.filter((episode) => String(episode.epoch) === epoch).reverse().map((episode) => [episode.task, episode]))));
  const gain = (task) => after.get(task).return - before.get(task).return;
  const tasks = [...after.keys()].filter((task) => before.has(task)).sort((a, b) => gain(b) - gain(a));
  const label = (task) => `${number(before.get(task).return)} → ${number(after.get(task).return)}: ${task.slice(0, 60)}`;
  const task = fill("pair-task", tasks.map((one) => [one, label(one)]));
  byId("pair").hidden = !later;
  byId("no-pair").hidden = Boolean(tasks.length);
  for (const [id, name, side] of [["before", "Before", before], ["after", "After", after]]) {
    const cards = tasks.length ? [element("h3", "side", name), ...episodeCards(run, side.get(task), NO_SEARCH)] : [];
    cards.forEach((card, row) => { card.style.gridRow = row + 1; });
    byId(id).replaceChildren(...cards);
  }
}

function show() {
  const run = RUNS[fill("run", RUNS.map(({ name }, index) => [index, name]))];
  byId("sampling").textContent = run.note;
  showList(run);
  showPair(run);
}

function startViewer() {
  // What the controls show, since a choice that is no longer on offer must not come back later.
  const shown = (ids) => Object.fromEntries(ids.map((id) => [id, byId(id).value === ALL && id !== "search" ? null : byId(id).value]));
  let isTyping = false;
  for (const id of ["run", "split", "epoch", "outcome"]) {
    byId(id).onchange = () => go({ ...shown(RUNS.length > 1 ? ["run", ...FILTERS] : FILTERS), episode: null });
  }
  byId("search").oninput = () => {
    go({ ...shown(FILTERS), episode: null }, isTyping ? "replaceState" : "pushState");
    isTyping = true;
  };
  byId("search").onblur = () => { isTyping = false; };
  byId("pair").onchange = () => go(shown(PAIR));
  byId("filters").onsubmit = (event) => event.preventDefault();
  for (const link of document.querySelectorAll("nav a")) {
    link.onclick = (event) => {
      event.preventDefault();
      document.querySelector(link.hash).scrollIntoView();
    };
  }
  window.onpopstate = window.onpageshow = () => {
    isTyping = false;
    show();
  };
  show();
  const named = [...address().keys()];
  if (named.length && performance.getEntriesByType("navigation")[0]?.type === "navigate") {
    byId(named.every((name) => PAIR.includes(name)) ? "compare" : "episodes").scrollIntoView();
  }
}
