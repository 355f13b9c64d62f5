// The list of episodes, with its filters and keys, and the episode that is chosen.
"use strict";

const PAGE = 200;
const ALL = "all";
const FAILURES = ["no success", "cut short", "error"];
const STEPS = { ArrowLeft: -1, ArrowUp: -1, ArrowRight: 1, ArrowDown: 1 };
const counted = (count) => count.toLocaleString("en");
const withAll = (names) => [ALL, ...distinct(names).sort()].map((name) => [name, name]);
let listed = [];

// A new episode is read from its top, however far down the last one was.
function choose(changes, how) {
  go({ episode: null, turn: null, at: "episodes", ...changes }, how);
  if (byId("episode").getBoundingClientRect().top < 0) byId("episodes").scrollIntoView();
}

function listItem(run, episode, search, isChosen) {
  const when = episode.epoch < 0 ? unnumbered(run) : `epoch ${episode.epoch}`;
  const facts = element("small", "", `${returnOf(episode)} · ${episode.split}, ${when}`);
  const item = button(
    "", () => choose({ episode: idOf(episode) }),
    element("span", "title", titleOf(run, episode)), element("span", "line", outcomeTag(run, episode), facts),
    snippet(episode, search), strip(run, episode, search),
  );
  Object.assign(item.dataset, { episode: idOf(episode), task: episode.task });
  return Object.assign(item, { ariaPressed: String(isChosen), tabIndex: isChosen ? 0 : -1 });
}

function outcomeOptions(outcomes) {
  const present = (names) => names.filter((name) => outcomes.includes(name));
  const failures = present(FAILURES).map((name) => [name, `– ${name}`]);
  const plain = (...names) => present(names).map((name) => [name, name]);
  return [[ALL, ALL], ...plain("success", "finished"), ["failure", "all failures"], ...failures, ...plain("demonstration")];
}

// Each filter that the address names, as a test of an episode.
function filtersOf(run, search) {
  const named = (id) => state.get(id) ?? ALL;
  return {
    split: (episode) => [ALL, episode.split].includes(named("split")),
    epoch: (episode) => [ALL, String(episode.epoch)].includes(named("epoch")),
    outcome: (episode) => [ALL, outcomeOf(run, episode)].includes(named("outcome"))
      || (named("outcome") === "failure" && FAILURES.includes(outcomeOf(run, episode))),
    search: search.accepts,
  };
}

function readSearch() {
  const scope = fill("in", [[ALL, "everything"], ["wrote", "what the agent wrote"], ["saw", "what the agent saw"]]);
  try {
    return parseSearch(state.get("search") ?? "", scope);
  } catch (error) {
    return { ...NO_SEARCH, accepts: () => false, fault: error.message };
  }
}

function filtered(run, search) {
  const filters = filtersOf(run, search);
  fill("split", withAll(run.episodes.map((episode) => episode.split)));
  const ofSplit = run.episodes.filter(filters.split);
  fill("epoch", [[ALL, ALL], ...epochOptions(run, ofSplit)]);
  fill("outcome", outcomeOptions(ofSplit.map((episode) => outcomeOf(run, episode))));
  if (byId("search").value !== (state.get("search") ?? "")) byId("search").value = state.get("search") ?? "";
  return ofSplit.filter((episode) => Object.values(filters).every((accepts) => accepts(episode)));
}

function showList(run) {
  const linked = run.episodes.find((episode) => idOf(episode) === state.get("episode"));
  // A link's episode wins over a filter that would hide it.
  for (const [id, accepts] of Object.entries(filtersOf(run, readSearch()))) if (linked && !accepts(linked)) state.delete(id);
  const [search, list] = [readSearch(), byId("list")];
  listed = filtered(run, search);
  const chosen = state.has("episode") ? linked : listed[0];
  if (chosen) state.set("episode", idOf(chosen));
  const first = PAGE * Math.floor(Math.max(0, listed.indexOf(chosen)) / PAGE);
  const whole = `${run.is_sample ? "a sample of " : ""}${counted(run.episodes.length)} episodes`;
  byId("count").textContent = search.fault ?? `${counted(listed.length)} of ${whole}`;
  byId("pages").hidden = listed.length <= PAGE;
  byId("range").textContent = `${counted(first + 1)} to ${counted(Math.min(listed.length, first + PAGE))}`;
  for (const [id, target] of [["previous", listed[first - PAGE]], ["next", listed[first + PAGE]]]) {
    Object.assign(byId(id), { disabled: !target, onclick: () => choose({ episode: idOf(target) }) });
  }
  const [scrolled, hadFocus] = [list.scrollTop, list.contains(document.activeElement)];
  list.replaceChildren(...listed.slice(first, first + PAGE).map((one) => listItem(run, one, search, one === chosen)));
  list.scrollTop = scrolled;
  const item = list.querySelector("[aria-pressed=true]");
  if (item) reveal(item, list);
  if (item && hadFocus) item.focus({ preventScroll: true });
  showEpisode(run, chosen, search);
}

function showEpisode(run, episode, search) {
  const box = byId("episode");
  if (!episode) {
    box.replaceChildren(note(state.has("episode") ? "The episode that this link names is not in this page." : "No episode matches."));
    return;
  }
  const bar = episode.turns.length > 1 ? [turnBar(run, episode, search)] : [];
  box.replaceChildren(episodeHead(run, episode, search), ...bar, ...turnCards(run, episode, search));
  box.style.setProperty("--bar", `${bar[0]?.offsetHeight ?? 0}px`);
  for (const own of box.querySelectorAll("[data-turn]")) own.classList.toggle("chosen", own.dataset.turn === state.get("turn"));
  for (const text of box.querySelectorAll("pre:has(mark), .row:has(mark)")) reveal(text.querySelector("mark"), text);
}

// Scrolls the box alone, where scrollIntoView would move the page too.
function reveal(inner, box) {
  const [own, outer] = [inner.getBoundingClientRect(), box.getBoundingClientRect()];
  if (own.top < outer.top) box.scrollTop += own.top - outer.top;
  else if (own.bottom > outer.bottom) box.scrollTop += Math.min(own.top - outer.top, own.bottom - outer.bottom + 24);
}

function show() {
  const run = RUNS[fill("run", RUNS.map(({ name }, index) => [index, name]))];
  byId("sampling").textContent = run.note;
  showList(run);
  showPair(run);
}

// Up and down scroll the page, unless the list or the search has the focus. Left and right also work from a filter,
// which keeps the focus once it is set.
function stepOf(event) {
  if (event.altKey || event.ctrlKey || event.metaKey || event.shiftKey || event.isComposing) return 0;
  const isVertical = ["ArrowUp", "ArrowDown"].includes(event.key);
  const isFree = isVertical ? event.target.closest("#list, #search") : !event.target.closest("input, #pair");
  return (isFree && isInView(byId("episodes")) && STEPS[event.key]) || 0;
}

function startKeys() {
  let last = 0;
  addEventListener("keydown", (event) => {
    const step = stepOf(event);
    if (!step) return;
    event.preventDefault();
    if (event.repeat && event.timeStamp - last < 100) return; // browsers limit how often the address may change
    last = event.timeStamp;
    const next = listed[listed.findIndex((episode) => idOf(episode) === state.get("episode")) + step];
    if (next) choose({ episode: idOf(next) }, "replaceState");
  });
}

function startViewer() {
  let isTyping = false;
  for (const id of ["run", "split", "epoch", "outcome", "in"]) {
    byId(id).onchange = () => choose({ [id]: byId(id).value === ALL ? null : byId(id).value });
  }
  byId("search").oninput = () => {
    choose({ search: byId("search").value }, isTyping ? "replaceState" : "pushState");
    isTyping = true;
  };
  const endTyping = () => { isTyping = false; };
  byId("search").onblur = endTyping;
  addEventListener("popstate", endTyping);
  byId("filters").onsubmit = (event) => event.preventDefault();
  startKeys();
  startPair();
  startAddress();
}
