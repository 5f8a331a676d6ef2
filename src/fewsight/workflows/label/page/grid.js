// The images of one screen: how they are grouped and drawn, and which are selected.
//
// A card has the `label` that is on disk, and perhaps a `suggestion`. Both are lists of class names. An answer
// is `unsaved` until the server has confirmed it, and a `draft` of several labels is no answer yet.

import { button, element, find } from "./elements.js";

export const inWords = (classes) => classes.join(", ") || "none";

/** Tell whether a card's picture has loaded, and nothing hides most of it. */
function isInView(node) {
  const { left, top, width, height } = node.firstChild.getBoundingClientRect();
  const isUncovered = (share) => node.contains(document.elementFromPoint(left + width / 2, top + share * height));
  return node.firstChild.naturalWidth > 0 && [0.2, 0.8].every(isUncovered);
}

export class Grid {
  cards = [];
  current = null;
  #selected = new Set();
  #kind = "";
  #onView;
  #onAccept;

  constructor(onView, onAccept) {
    this.#onView = onView;
    this.#onAccept = onAccept;
  }

  show(screen) {
    this.#kind = screen.kind;
    const groups = new Map();
    for (const card of screen.cards) {
      card.group ??= this.#groupOf(card);
      groups.set(card.group, [...(groups.get(card.group) ?? []), card]);
    }
    const largestFirst = [...groups].sort(([, some], [, others]) => others.length - some.length);
    this.cards = largestFirst.flatMap(([, cards]) => cards);
    find("#grid").replaceChildren(...largestFirst.map(([title, cards]) => this.#group(title, cards)));
    this.#selected.clear();
    window.scrollTo(0, 0);
    this.moveTo(this.cards[0] ?? null);
  }

  /** The cards that a key acts on. */
  targets() {
    if (this.#selected.size) return this.cards.filter((card) => this.#selected.has(card));
    return this.current ? [this.current] : [];
  }

  isAnswered(card) {
    if (card.draft) return false;
    if (card.unsaved) return !card.unsaved.hasFailed;
    return this.#kind === "review" ? Boolean(card.isReviewed) : card.label !== null || card.isSkipped;
  }

  moveTo(card) {
    this.current = card;
    this.draw();
    if (!find("dialog[open]")) card?.node.focus();
  }

  /** Clear the selection, and go on from the marked card to the first that has no answer. */
  moveOn() {
    const index = this.cards.indexOf(this.current);
    const after = [...this.cards.slice(index), ...this.cards.slice(0, index)];
    this.#selected.clear();
    this.moveTo(after.find((card) => !this.isAnswered(card)) ?? this.current);
  }

  moveBy(arrow, selects) {
    const from = this.current;
    if (!from) return;
    const step = arrow === "ArrowLeft" || arrow === "ArrowUp" ? -1 : 1;
    const isSideways = arrow === "ArrowLeft" || arrow === "ArrowRight";
    const to = (isSideways ? this.cards[this.cards.indexOf(from) + step] : this.#inNextLine(from, step)) ?? from;
    if (selects) this.#selectBetween(from, to);
    this.moveTo(to);
  }

  /** Select these cards or, if they all are selected, no longer. */
  toggle(cards) {
    const areSelected = cards.every((card) => this.#selected.has(card));
    for (const card of cards) areSelected ? this.#selected.delete(card) : this.#selected.add(card);
    this.draw();
  }

  clearSelection() {
    this.#selected.clear();
    this.draw();
  }

  draw() {
    for (const card of this.cards) {
      const { node } = card;
      card.isSeen ||= isInView(node);
      const isSaved = !card.unsaved && !card.draft && this.isAnswered(card);
      node.tabIndex = card === this.current ? 0 : -1;
      node.setAttribute("aria-selected", this.#selected.has(card));
      node.classList.toggle("is-current", card === this.current);
      node.classList.toggle("is-saved", isSaved && card.label !== null && !card.isPassed);
      node.classList.toggle("is-skipped", isSaved && (card.isSkipped || Boolean(card.isPassed)));
      node.classList.toggle("is-unsaved", Boolean(card.unsaved?.hasFailed));
      node.lastChild.textContent = this.caption(card);
    }
  }

  caption(card) {
    if (card.draft) return `${inWords(card.draft)}?`;
    if (card.unsaved) {
      const answer = card.unsaved.classes ? inWords(card.unsaved.classes) : "skip";
      return `${card.unsaved.hasFailed ? "Not saved" : "Saving"}: ${answer}`;
    }
    if (card.isPassed) return "Left as it is";
    if (card.isSkipped) return "Skipped";
    if (this.isAnswered(card)) return `✓ ${inWords(card.label)}`;
    if (!card.suggestion) return "";
    return this.#kind === "review" ? `Model: ${inWords(card.suggestion)}` : `${inWords(card.suggestion)}?`;
  }

  #groupOf(card) {
    if (this.#kind === "review") return `Labelled ${inWords(card.label)}`;
    if (this.#kind === "labelled") return inWords(card.label);
    return card.suggestion ? inWords(card.suggestion) : "";
  }

  #group(title, cards) {
    const heading = element("div", {}, element("h3", { title }, title));
    if (cards[0].suggestion && this.#kind !== "review") {
      const accept = button(() => this.#onAccept(cards), `Accept ${cards.length}`);
      accept.tabIndex = -1;
      heading.append(accept);
    }
    const attributes = { class: "cards", role: "listbox", "aria-multiselectable": true, "aria-label": title || "Images" };
    const list = element("div", attributes, ...cards.map((card) => this.#card(card)));
    return element("section", { class: "group" }, heading, list);
  }

  #card(card) {
    const src = card.picture ?? `pictures/${card.row}`;
    const picture = element("img", { src, alt: card.path, draggable: false });
    card.node = element("div", { class: "card", role: "option", title: card.path }, picture, element("span"));
    card.node.addEventListener("click", (event) => {
      if (event.shiftKey && this.current) this.#selectBetween(this.current, card);
      else this.toggle([card]);
      this.moveTo(card);
    });
    card.node.addEventListener("dblclick", this.#onView);
    return card.node;
  }

  #selectBetween(...ends) {
    const [first, last] = ends.map((card) => this.cards.indexOf(card)).sort((a, b) => a - b);
    for (const card of this.cards.slice(first, last + 1)) this.#selected.add(card);
  }

  #inNextLine(from, step) {
    const start = from.node.getBoundingClientRect();
    const distanceTo = (card) => {
      const box = card.node.getBoundingClientRect();
      const down = step * (box.top - start.top);
      return down > start.height / 2 ? 100 * down + Math.abs(box.left - start.left) : Infinity;
    };
    return this.cards.filter((card) => distanceTo(card) < Infinity).sort((a, b) => distanceTo(a) - distanceTo(b))[0];
  }
}
