"""The finding of ``compare``, in plain words."""

from fewsight.reporting.compare_record import Choice, Verdict
from fewsight.reporting.compare_tables import with_interval
from fewsight.reporting.tables import p_value, percent


def summarise(verdict: Verdict, chosen: Choice | None, p: float | None, images: int, picked: bool) -> str:
    """``p`` is the chosen encoder's smallest adjusted p; ``picked`` says whether it had rivals."""
    if chosen is None:
        return "Only noise was scored, which shows what chance can do on these labels. Name an encoder too."
    rows = {row.metric: row for row in chosen.results}
    accuracy, best = rows["accuracy"], f"{chosen.encoder} with the {chosen.probe} probe"
    scores = (
        f"{'Corrected for having been picked, it' if picked else 'It'} scores AUC "
        f"{with_interval(rows['auc'])} and accuracy {with_interval(accuracy)}, where always guessing the "
        f"largest class gives {percent(accuracy.baseline)}."
    )
    if verdict in ("too few", "no signal"):
        opening = (
            f"The data are too few to say: on these {images:,} images"
            if verdict == "too few"
            else "No encoder sees these labels:"
        )
        advice = (
            "Label more images, above all of the smallest class."
            if verdict == "too few"
            else "Check the labels, or try other encoders."
        )
        return (
            f"{opening} the top score, that of {best}, cannot be told from luck (adjusted p = {p_value(p)}). "
            f"{scores} {advice}"
        )
    if verdict == "untested":
        sentences = [
            f"The top score is that of {best}, but too few permutations were run to rule out luck.",
            scores,
        ]
    else:
        sentences = [f"Use {best}.", f"It beats shuffled labels (adjusted p = {p_value(p)}).", scores]
    if (accuracy.low or 0) <= (accuracy.baseline or 0):
        sentences.append("Its accuracy is not clearly above that guess.")
    if chosen.indistinguishable:
        sentences.append(f"These data cannot tell it apart from {_listed(chosen.indistinguishable, 'or')}.")
    if chosen.behind:
        sentences.append(f"It is clearly ahead of {_listed(chosen.behind, 'and')}.")
    return " ".join(sentences)


def _listed(names: list[str], last: str) -> str:
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} {last} {names[-1]}"
