// What each kind of screen says of itself.

import { counted } from "./elements.js";

/** Return a screen's title and its hint. */
export function headings(screen, status) {
  const isEmpty = !screen.cards.length;
  const more = screen.left ? ` ${counted(screen.left, "more image")} follow${screen.left === 1 ? "s" : ""}.` : "";
  let how = "Press a class's number for each image, or select several first.";
  if (status.task === "multilabel") how = "The numbers switch labels on and off, and A saves them.";
  if (!status.classes.length) how = "Press N to name the class of the marked image.";
  switch (screen.kind) {
    case "next":
      if (!screen.cards[0].suggestion) return ["Typical images, as different as can be", how];
      return ["What the model would learn most from", `Correct the wrong suggestions, then press Enter. ${how}`];
    case "random":
      return ["Random images, until the model has seen enough to choose", how];
    case "checks":
      return ["Random checks", `They measure the model, so nothing is suggested. Skipping hard ones flatters it. ${how}`];
    case "similar":
      if (isEmpty) return ["Nothing like it to label", "The model has not seen that image yet, or all are labelled."];
      return ["More like that one", how];
    case "review":
      if (isEmpty && status.embedded < status.images) {
        return ["No label is in doubt so far", "The model has not seen every image yet. Look again later."];
      }
      if (isEmpty) return ["No label is in doubt", "The model disputes none of the labels that are still to be reviewed."];
      return ["Labels that the model disputes", `A takes the model's answer. Enter keeps the other labels.${more}`];
    case "labelled":
      return isEmpty ? ["No labelled images here", "Press L to label some."] : ["Done so far", `${how}${more}`];
    case "skipped":
      return isEmpty ? ["No skipped images", "Press L to go on."] : ["Skipped images", `${how}${more}`];
    default:
      return ["Nothing is left to label", `Press R to review the labels. Or press Finish, and then run: ${status.nextCommand}`];
  }
}
