// What surrounds the images: the classes, the counts, and the accuracy with its curve.

import { button, counted, element, find, shape, showText } from "./elements.js";

export const NUMBER_KEYS = [..."1234567890"];
const percent = (share) => `${Math.round(100 * share)}%`;
let classesDrawn = "";

export function drawStatus(status, onClass) {
  document.title = `${status.name} · fewsight`;
  showText("#name", status.name);
  find("#progress").hidden = false;
  showText("#counts", `${status.labelled.toLocaleString("en")} of ${counted(status.images, "image")} labelled`);
  showText("#table", `Labels go to ${status.table}`);
  showText(
    "#table-fault",
    status.tableFault && `Your labels are safe in the history, but the table is behind. ${status.tableFault}`,
  );
  const shown = status.shownBands.map((band) => status.bands[band]).join(", ");
  showText("#bands", shown && `Shown: ${shown}. The large view has every band, and --bands picks others.`);

  find("#embedding").hidden = status.embedded >= status.images;
  Object.assign(find("#embedding progress"), { max: status.images, value: status.embedded });
  find("#embedding span").textContent = `The model has seen ${counted(status.embedded, "image")} so far.`;

  find("#folders").hidden = status.foldersAreClasses === null;
  find("#folders span").textContent = `The folders' names are ${status.foldersAreClasses ? "" : "not "}taken as labels.`;
  find("#folders button").textContent = status.foldersAreClasses ? "They are no classes" : "They are classes";

  // Drawing them again would take the keyboard's focus away.
  if (JSON.stringify(status.classes) === classesDrawn) return;
  classesDrawn = JSON.stringify(status.classes);
  const buttons = status.classes.map(({ name, count }, index) => {
    const key = index < NUMBER_KEYS.length ? element("kbd", {}, NUMBER_KEYS[index]) : "";
    return button(() => onClass(name), key, element("span", {}, name), element("span", { class: "hint" }, count));
  });
  find("#classes").replaceChildren(...buttons);
  find("#class-names").replaceChildren(...status.classes.map(({ name }) => element("option", { value: name })));
}

export function drawProgress(progress, nextCommand) {
  const { accuracy } = progress;
  showText("#accuracy", accuracy ? `${percent(accuracy.value)} (${percent(accuracy.low)} to ${percent(accuracy.high)})` : "");
  const skipped = progress.skippedChecks ? ` It leaves out ${counted(progress.skippedChecks, "skipped check")}.` : "";
  showText("#score", progress.basis + skipped);
  showText("#advice", progress.can_stop ? "" : progress.advice);
  showText("#can-stop", progress.can_stop ? `${progress.advice} Press Finish, and then run: ${nextCommand}` : "");
  find('[data-key="c"]').hidden = !progress.checksLeft;
  find("#curve").replaceChildren(...(progress.curve.length > 1 ? curve(progress) : []));
}

function curve({ curve: points, baseline }) {
  const most = points.at(-1).labels;
  const x = (labels) => 32 + (200 * labels) / most;
  const y = (share) => 105 - 98 * share;
  const along = (field) => points.map((point) => `${x(point.labels)},${y(point[field])}`);
  const across = (share, style) => shape("line", { x1: x(0), x2: x(most), y1: y(share), y2: y(share), class: style });
  const text = (left, top, anchor, content) => shape("text", { x: left, y: top, "text-anchor": anchor }, content);
  return [
    ...[0, 0.5, 1].flatMap((share) => [across(share, "axis"), text(x(0) - 4, y(share) + 3, "end", percent(share))]),
    shape("polygon", { points: [...along("low"), ...along("high").reverse()].join(" "), class: "band" }),
    shape("polyline", { points: along("value").join(" "), class: "line" }),
    across(baseline, "baseline"),
    text(x(0), 120, "start", "0"),
    text(x(most), 120, "end", counted(most, "label")),
  ];
}
