// What each key does, and the saving of answers. An answer shows as saved only once the server says so.

import { drawViewer, openForm } from "./dialogs.js";
import { counted, element, find, showText } from "./elements.js";
import { Grid, inWords } from "./grid.js";
import { NUMBER_KEYS, drawProgress, drawStatus } from "./panels.js";
import { Disconnected, ask } from "./server.js";
import { headings } from "./wording.js";

const POLL_MS = 1500;
// A second press of Enter must not accept a screen that nobody has looked at.
const LEAST_LOOK_MS = 500;
const LISTS = ["review", "labelled", "skipped"];

let status = null;
let screen = null;
let shownAt = 0;
let scoredAt = 0;
let isLeaving = false;
let hasFinished = false;
let queue = Promise.resolve();
const undoable = [];
const grid = new Grid(view, (cards) => accept(cards.filter((card) => !grid.isAnswered(card))));

const areSets = () => status.task === "multilabel";
const isSame = (some, others) => JSON.stringify(some?.toSorted()) === JSON.stringify(others?.toSorted());
const unsavedCards = () => grid.cards.filter((card) => card.unsaved);
const tell = (text) => showText("#message", text);

/** Do some work after all that was asked for before it, so that the server gets the answers in order. */
function inTurn(work) {
  const done = queue.then(work);
  queue = done.catch(report).finally(draw);
  return done;
}

function report(error) {
  if (!(error instanceof Disconnected)) tell(error.message);
  else if (!hasFinished) {
    showText(
      "#disconnected",
      "The server does not answer. Every label with a tick is on disk. If it has stopped, repeat the command " +
        "and open its new address.",
    );
  }
}

function draw() {
  if (!screen || hasFinished) return;
  grid.draw();
  const unsaved = unsavedCards();
  const failed = unsaved.filter((card) => card.unsaved.hasFailed).length;
  const saving = unsaved.length ? "Saving…" : undoable.length ? "Saved" : "";
  find("#saved").textContent = failed ? `${counted(failed, "answer")} not saved` : saving;
  find("#saved").classList.toggle("is-behind", failed > 0);

  const open = grid.cards.filter((card) => !grid.isAnswered(card));
  const proposed = open.filter(proposalFor).length;
  const verb = screen.kind === "review" ? "Keep" : "Accept";
  const next = open.some((card) => card.suggestion && !card.isSeen) ? "see the rest" : "go on";
  find("#go-on span").textContent = failed ? "Save again" : proposed ? `${verb} ${proposed} and ${next}` : "Go on";
  find("#go-on").disabled = screen.kind === "finished";
  for (const key of "sv") find(`footer [data-key="${key}"]`).disabled = !grid.current;
  find('[data-key="a"]').disabled = !areSets() && !grid.current?.suggestion;
  find('[data-key="m"]').disabled = !grid.current || grid.current.isCheck;
  find('[data-key="u"]').disabled = !undoable.length;
  if (!find("#viewer").open || !grid.current) return;
  drawViewer(grid.current, grid.caption(grid.current), status.bands);
  grid.current.isSeen = true;
}

function present(next) {
  screen = next;
  shownAt = performance.now();
  const [title, hint] = headings(screen, status);
  showText("#title", title);
  showText("#hint", hint);
  const tab = { review: "review", labelled: "labelled", skipped: "labelled" }[screen.kind] ?? "next";
  for (const each of document.querySelectorAll("nav button")) {
    each.dataset.screen === tab ? each.setAttribute("aria-current", "page") : each.removeAttribute("aria-current");
  }
  find("#filter").hidden = tab !== "labelled";
  const filters = ["All labelled images", "Skipped images", ...status.classes.map(({ name }) => name)];
  find("#filter select").replaceChildren(...filters.map((text) => element("option", {}, text)));
  find("#filter select").selectedIndex = screen.wish.filter ?? 0;
  find("footer").hidden = false;
  if (!screen.cards.length) find("#viewer").close();
  grid.show(screen);
}

async function load(wish) {
  const { filter, ...asked } = wish;
  present({ ...(await ask("screen", asked)), wish });
  // The accuracy stands still during a screen. Otherwise it would tell what the model says of each check.
  refreshProgress().catch(report);
}

/** Go to another screen, unless that would lose an answer. */
function open(wish) {
  if (isLeaving) return;
  isLeaving = true;
  const done = inTurn(async () => {
    if (unsavedCards().length) return;
    if (grid.cards.some((card) => card.draft)) throw new Error("Some labels are not saved yet. Press Enter first.");
    tell("");
    await load(wish);
  });
  done.catch(() => {}).finally(() => (isLeaving = false));
}

async function refreshStatus() {
  const latest = await ask("status");
  showText("#disconnected", "");
  if (!latest || hasFinished) return;
  status = latest;
  drawStatus(status, giveClass);
}

// Working out the progress takes time from the embedding, so it waits for a tenth more images, or the last.
const hasSeenMore = () => status.embedded > scoredAt && status.embedded >= Math.min(1.1 * scoredAt, status.images);

async function refreshProgress() {
  scoredAt = status.embedded;
  drawProgress(await ask("progress"), status.nextCommand);
}

/** Save what `classesOf` gives each card. Null skips it. */
function answer(cards, classesOf) {
  if (!cards.length || isLeaving) return;
  const answers = cards.map((card) => ({ classes: classesOf(card) }));
  cards.forEach((card, index) => Object.assign(card, { unsaved: answers[index], draft: null, isPassed: false }));
  const from = screen;
  tell("");
  grid.moveOn();
  draw();
  inTurn(async () => {
    try {
      const saved = await ask("save", {
        answers: cards.map((card, index) => [card.row, answers[index].classes, card.label]),
        in_review: from.kind === "review",
      });
      if (saved.revision) undoable.push({ revision: saved.revision, screen: from, cards });
      cards.forEach((card, index) => settle(card, answers[index], saved.cards[index]));
    } catch (error) {
      for (const each of answers) each.hasFailed = true;
      throw error;
    } finally {
      refreshStatus().catch(report);
    }
  });
}

function settle(card, sent, onDisk) {
  const isRefused = !isSame(onDisk.label, sent.classes) && onDisk.isInConflict;
  Object.assign(card, onDisk);
  if (isRefused) {
    sent.hasFailed = true;
    const meanwhile = onDisk.label ? `was labelled ${inWords(onDisk.label)}` : "lost its label";
    tell(`${card.path} ${meanwhile} in another tab or in the table. Enter saves your answer instead, and Esc drops it.`);
  } else if (card.unsaved === sent) {
    Object.assign(card, { unsaved: null, isReviewed: true });
  }
}

function giveClass(name) {
  const cards = grid.targets();
  if (!areSets()) return answer(cards, () => [name]);
  const shown = (card) => card.draft ?? card.unsaved?.classes ?? card.label ?? card.suggestion ?? [];
  const isOn = cards.every((card) => shown(card).includes(name));
  for (const card of cards) card.draft = [...shown(card).filter((each) => each !== name), ...(isOn ? [] : [name])];
  grid.moveTo(grid.current);
  draw();
}

function accept(cards) {
  const proposal = (card) => card.draft ?? card.suggestion ?? (areSets() ? (card.label ?? []) : null);
  answer(cards.filter(proposal), proposal);
}

/** Return what Enter would save for a card that has no answer yet. It accepts nothing that nobody has seen. */
function proposalFor(card) {
  if (card.draft || !card.isSeen) return card.draft;
  return screen.kind === "review" ? card.label : card.suggestion;
}

function skip() {
  if (screen.kind !== "review") return answer(grid.targets(), () => null);
  for (const card of grid.targets()) Object.assign(card, { isReviewed: true, isPassed: true, draft: null });
  grid.moveOn();
}

function goOn() {
  const failed = unsavedCards().filter((card) => card.unsaved.hasFailed);
  if (failed.length) return answer(failed, (card) => card.unsaved.classes);
  if (performance.now() - shownAt < LEAST_LOOK_MS) return;
  const accepted = grid.cards.filter((card) => !grid.isAnswered(card) && proposalFor(card));
  answer(accepted, proposalFor);
  const left = grid.cards.filter((card) => !grid.isAnswered(card));
  const { wish, kind } = screen;
  if (left.length && (kind !== "similar" || left[0].suggestion)) {
    grid.moveTo(left[0]);
    left[0].node.scrollIntoView();
    shownAt = performance.now();
    if (!accepted.length) tell(`Label or skip the ${counted(left.length, "image")} without an answer first.`);
  } else if (LISTS.includes(kind) && grid.cards.length) {
    open({ ...wish, passed: [...(wish.passed ?? []), ...grid.cards.map((card) => card.row)] });
  } else {
    open({ kind: "next" });
  }
}

function undo() {
  const drafts = grid.cards.filter((card) => card.draft);
  for (const card of drafts) card.draft = null;
  if (drafts.length) return;
  inTurn(async () => {
    const last = undoable.at(-1);
    if (!last || unsavedCards().length) return;
    const { revision, cards = [] } = last;
    const undone = await ask("undo", { revision, rows: cards.map((card) => card.row) });
    undoable.pop();
    // A mistyped class goes with its first label.
    if (undoable.at(-1)?.goesWithNext) await ask("undo", { revision: undoable.pop().revision });
    cards.forEach((card, index) => Object.assign(card, undone.cards[index], { isReviewed: false }));
    await refreshStatus();
    if (last.screen && last.screen !== screen) present(last.screen);
    if (last.screen) grid.moveTo(cards[0]);
    else await load(screen.wish);
    if (last.what) tell(`Undone: ${last.what}.`);
  });
}

/** Change the classes. `what` names the change for when it is undone. */
function change(action, body, what) {
  return inTurn(async () => {
    undoable.push({ ...(await ask(action, body)), what });
    await refreshStatus();
  });
}

function nameClass() {
  const count = grid.targets().length;
  const adds = status.task === "ordinal" ? "" : " A new name adds a class.";
  find("#naming .hint").textContent = count ? `For ${counted(count, "image")}.${adds}` : "";
  openForm("#naming", async (typed, purpose) => {
    const names = status.classes.map(({ name }) => name);
    let name = names.find((each) => each === typed) ?? names.find((each) => isSpelling(each, typed));
    if (name === undefined) {
      await change("add-class", { name: typed }, `adding ${typed}`);
      name = status.classes.at(-1).name;
      undoable.at(-1).goesWithNext = purpose === "label" && !areSets() && count > 0;
      showText("#hint", headings(screen, status)[1]);
    }
    if (purpose === "label") giveClass(name);
  });
}

// Case tells apart names of one or two letters, as it does in a table.
const isSpelling = (name, typed) => typed.length > 2 && name.toLowerCase() === typed.toLowerCase();

function renameClass() {
  if (!status.classes.length) return tell("There are no classes yet. Press N to name one.");
  const choice = find("#renaming select");
  choice.replaceChildren(...status.classes.map(({ name }) => element("option", { value: name }, name)));
  openForm("#renaming", async (typed) => {
    await change("rename-class", { old: choice.value, new: typed }, `renaming ${choice.value}`);
    open(screen.kind === "labelled" ? { kind: "labelled" } : screen.wish);
  });
}

function view() {
  const viewer = find("#viewer");
  if (viewer.open) return viewer.close();
  if (grid.current) viewer.showModal();
  draw();
}

function escape() {
  grid.clearSelection();
  for (const card of unsavedCards()) if (card.unsaved.hasFailed) card.unsaved = null;
  tell("");
}

async function finish() {
  await queue;
  if (unsavedCards().length || grid.cards.some((card) => card.draft)) {
    return tell("Some answers are not saved. Press Enter first.");
  }
  await refreshStatus();
  await ask("finish");
  hasFinished = true;
  for (const part of document.querySelectorAll("header button, #classes-panel, #grid, #filter, #folders, #can-stop, aside button, footer")) {
    part.hidden = true;
  }
  showText("#title", "Finished. You can close this tab.");
  find("#hint").classList.remove("hint");
  showText("#hint", `To make the model, run: ${status.nextCommand}`);
}

const KEYS = {
  Enter: goOn,
  Escape: escape,
  " ": () => grid.current && grid.toggle([grid.current]),
  g: () => grid.toggle(grid.cards.filter((card) => card.group === grid.current.group)),
  a: () => accept(grid.targets().filter((card) => card.draft || !grid.isAnswered(card))),
  s: skip,
  u: undo,
  v: view,
  m: () => grid.current && !grid.current.isCheck && open({ kind: "similar", row: grid.current.row }),
  n: nameClass,
  e: renameClass,
  l: () => open({ kind: "next" }),
  c: () => open({ kind: "checks" }),
  r: () => open({ kind: "review" }),
  d: () => open({ kind: "labelled" }),
  "?": () => find("#help").showModal(),
};

function actionOf(event) {
  const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
  if (event.ctrlKey || event.metaKey || event.altKey) return key === "z" && !event.altKey ? undo : null;
  if (key.startsWith("Arrow")) return () => grid.moveBy(key, event.shiftKey);
  if (event.repeat) return null;
  if (key === "Escape" && find("#viewer").open) return null;
  if ((key === "Enter" || key === " ") && event.target.matches("button:not(dialog *)")) return null;
  // A French keyboard has other signs on the number keys.
  const digit = key !== "?" && /^Digit\d$/.test(event.code) ? event.code.at(-1) : key;
  const named = status.classes[NUMBER_KEYS.indexOf(digit)];
  return named ? () => giveClass(named.name) : KEYS[key];
}

function perform(action) {
  if (!screen || hasFinished) return;
  action();
  draw();
}

document.addEventListener("keydown", (event) => {
  if (!screen || find("dialog[open]:not(#viewer)") || event.target.matches("select")) return;
  const action = actionOf(event);
  if (!action) return;
  event.preventDefault();
  perform(action);
});

function onClick(node, action) {
  node.addEventListener("click", () => {
    // Otherwise the next Enter would press this button again.
    grid.current?.node.focus({ preventScroll: true });
    perform(action);
  });
}

for (const node of document.querySelectorAll("[data-key]")) onClick(node, KEYS[node.dataset.key]);
onClick(find("#go-on"), goOn);
onClick(find("#finish"), () => finish().catch(report));
onClick(find("#folders button"), () => {
  const changed = change("folders", { are_classes: !status.foldersAreClasses }, "the choice about the folders");
  changed.then(() => open({ kind: "next" }), () => {});
});
find("#filter select").addEventListener("change", ({ target: { selectedIndex: filter } }) => {
  open({ kind: filter === 1 ? "skipped" : "labelled", name: status.classes[filter - 2]?.name, filter });
});
for (const dialog of document.querySelectorAll("dialog")) {
  dialog.addEventListener("close", () => grid.moveTo(grid.current));
}
// Each of these can bring images into view.
for (const type of ["scroll", "resize"]) window.addEventListener(type, draw);
find("#grid").addEventListener("load", draw, { capture: true });
window.addEventListener("beforeunload", (event) => {
  if (grid.cards.some((card) => card.unsaved || card.draft)) event.preventDefault();
});

async function poll() {
  if (hasFinished) return;
  try {
    await refreshStatus();
    if (status && !screen) await inTurn(() => load({ kind: status.labelled < status.images ? "next" : "review" }));
    else if (status && hasSeenMore() && screen.kind !== "checks") {
      await refreshProgress();
      if (screen.kind === "review" && !screen.cards.length) open(screen.wish);
    }
  } catch (error) {
    report(error);
  }
  setTimeout(poll, screen ? POLL_MS : POLL_MS / 5);
}

poll();
