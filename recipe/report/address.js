// The address holds all that was chosen, and the reader's place on the page. `show` draws what it says.
"use strict";

const SECTIONS = ["top", "curves", "credit", "episodes", "compare"];
let state = new URLSearchParams();

function remember(changes) {
  for (const [name, value] of Object.entries(changes)) {
    if (value === null || value === "") state.delete(name);
    else state.set(name, value);
  }
}

function writeAddress(how = "replaceState") {
  if (location.hash !== `#${state}`) history[how](null, "", `#${state}`);
}

function go(changes, how = "pushState") {
  remember(changes);
  show();
  writeAddress(how);
}

// Returns the chosen value, which is `usual` or the first if the address names none of the options.
function fill(id, options, usual) {
  const select = byId(id);
  const offers = (wanted) => options.some(([value]) => String(value) === wanted);
  const signature = JSON.stringify(options);
  if (select.signature !== signature) select.replaceChildren(...options.map(([value, label]) => new Option(label, value)));
  select.signature = signature;
  if (!offers(state.get(id))) state.delete(id); // or it would come back once it is on offer again
  select.value = [state.get(id), String(usual)].find(offers) ?? options[0]?.[0];
  return select.value;
}

const turnCardAt = (number) => [...byId("episode").querySelectorAll(".turn")].find((card) => card.dataset.turn === number);

function scrollToPlace() {
  const at = state.get("at");
  const card = at === "episodes" && turnCardAt(state.get("turn"));
  if (at === "top") scrollTo(0, 0);
  else if (card) card.scrollIntoView({ block: card.offsetHeight < innerHeight / 2 ? "center" : "start" });
  else byId(at).scrollIntoView();
}

function openAddress() {
  const hash = location.hash.slice(1);
  state = new URLSearchParams(hash.includes("=") ? hash : { at: hash });
  if (!SECTIONS.includes(state.get("at")) || !byId(state.get("at"))) {
    const named = [...state.keys()].filter((name) => name !== "at");
    state.set("at", !named.length ? "top" : named.some((name) => name.startsWith("pair-")) && !state.has("episode") ? "compare" : "episodes");
  }
  show();
  writeAddress();
  scrollToPlace();
}

// Whether a fair part of it is on the screen.
function isInView(node) {
  const { top, bottom } = node.getBoundingClientRect();
  return top < 0.8 * innerHeight && bottom > 0.2 * innerHeight;
}

// What the address names stays while it is in view. After that, it names what the middle of the screen shows.
function notePlace() {
  const top = (node) => node.getBoundingClientRect().top;
  const [section, card] = [byId(state.get("at")), turnCardAt(state.get("turn"))];
  if (card ? top(card) >= 0 && top(card) < innerHeight : isInView(section) && top(section) > -1) return;
  const isReached = (node) => node && top(node) < innerHeight / 2;
  const at = (scrollY && SECTIONS.findLast((id) => isReached(byId(id)))) || "top";
  const cards = at === "episodes" && top(byId("episode")) < 0 ? [...byId("episode").querySelectorAll(".turn")] : [];
  remember({ at, turn: cards.findLast(isReached)?.dataset.turn ?? null });
  writeAddress();
}

function startAddress() {
  history.scrollRestoration = "manual";
  let timer;
  addEventListener("scroll", () => {
    clearTimeout(timer);
    timer = setTimeout(notePlace, 100);
  });
  addEventListener("popstate", openAddress);
  // A browser may put its own memory of the controls back after the scripts have run.
  addEventListener("pageshow", show);
  for (const link of document.querySelectorAll("header nav a")) {
    link.onclick = (event) => {
      event.preventDefault();
      go({ at: link.hash.slice(1), turn: null }, "replaceState");
      scrollToPlace();
    };
  }
  openAddress();
}
