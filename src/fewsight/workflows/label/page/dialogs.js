// The large view, and the forms for naming classes.

import { element, find } from "./elements.js";

for (const close of document.querySelectorAll("dialog .close")) {
  close.addEventListener("click", () => close.closest("dialog").close());
}

export function drawViewer(card, caption, bandNames) {
  find("#viewer strong").textContent = caption;
  find("#viewer span").textContent = card.path;
  const picture = find("#viewer > img");
  const source = `pictures/${card.row}/large`;
  if (picture.getAttribute("src") === source) return;
  // A new element, so that the last image never stands under this one's name while it loads.
  picture.replaceWith(element("img", { src: source, alt: card.path }));
  const bands = bandNames.map((name, band) => {
    const image = element("img", { src: `pictures/${card.row}/bands/${band}`, alt: "", loading: "lazy" });
    return element("figure", {}, image, element("figcaption", {}, name));
  });
  find("#viewer .bands").replaceChildren(...bands);
}

/** Open a form, and keep it open for as long as `submit` throws an error. */
export function openForm(selector, submit) {
  const dialog = find(selector);
  const input = find("input", dialog);
  input.value = "";
  find(".error", dialog).textContent = "";
  find("form", dialog).onsubmit = async (event) => {
    event.preventDefault();
    try {
      await submit(input.value.trim(), event.submitter.value);
      dialog.close();
    } catch (error) {
      find(".error", dialog).textContent = error.message || "The server does not answer.";
    }
  };
  dialog.showModal();
}
