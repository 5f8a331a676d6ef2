"""Did training help, by how much, and how sure is that: in plain words."""

from collections.abc import Mapping, Sequence

from fewsight.core.results import Difference, ResultRow
from fewsight.reporting.tables import interval, percent, points

_PROTOCOL_NAMES = {"knn": "kNN", "attentive": "attentive-probe"}
_VERSUS = {1: "beats", 0: "cannot be told apart from", -1: "is worse than"}
_HELPED = {1: "Training helped", 0: "It is not clear that training helped"}
_FEW_TEST_IMAGES = 50


def direction(difference: Difference) -> int:
    """1 or -1 when both the interval and the test show a change, and otherwise 0."""
    if difference.low is None or difference.high is None or (difference.p or 0) >= 0.05:
        return 0
    return (difference.low > 0) - (difference.high < 0)


def training_verdict(rows: Sequence[ResultRow], differences: Sequence[Difference], protocol: str) -> str:
    scores = {row.encoder: row for row in rows if row.protocol == protocol}
    gains = {
        row.reference: row for row in differences if (row.encoder, row.protocol) == ("trained", protocol)
    }
    trained, gain = scores["trained"], gains["start"]
    opening = _HELPED.get(direction(gain), "Training made the encoder worse")
    sentences = [
        f"{opening}: {_PROTOCOL_NAMES.get(protocol, protocol)} accuracy on "
        f"{trained.n} test images went from {percent(scores['start'].value)} to {percent(trained.value)}, "
        f"{points(gain.value)} points (95% interval {interval(gain, points)})."
    ]
    if "pixels" in gains:
        versus = _VERSUS[direction(gains["pixels"])]
        sentences.append(f"That {versus} raw pixels, which score {percent(scores['pixels'].value)}.")
    return " ".join(sentences + _cautions(trained))


def _cautions(row: ResultRow) -> list[str]:
    cautions = []
    if (row.low or 0) <= (row.baseline or 0):
        cautions.append(
            f"It is not shown to beat always naming the commonest class ({percent(row.baseline)})."
        )
    if (row.n or 0) < _FEW_TEST_IMAGES:
        cautions.append(
            "So few test images say little; fewsight compare tests on every labelled image in turn."
        )
    return cautions


def run_verdict(
    winner: str,
    is_frozen: bool,
    rows: Sequence[ResultRow],
    differences: Sequence[Difference],
    ranks: Mapping[str, float],
    width: int,
) -> str:
    """The first of ``differences`` is the classifier's, from the strongest rival."""
    opening = f"Use {winner}, frozen." if is_frozen else f"Use the {winner}."
    if not rows:
        return (
            f"{opening} With no held-out labels to score on, its quality is not known. Its {width} features "
            f"have an effective rank of {ranks['chosen']:.0f}, against {ranks['untrained']:.0f} for an "
            f"untrained network; a rank near 1 would mean collapse, but a high one proves nothing. "
            f"Look at the report's neighbours, or add a few labels with --labelled."
        )
    own, gain = rows[0], differences[0]
    score = (
        f"Its classifier scores {percent(own.value)} on {own.n} test images (95% interval {interval(own)}; "
        f"baseline {percent(own.baseline)})."
    )
    if is_frozen:
        finding = f"That {_VERSUS[direction(gain)]} a linear probe on a small untrained network:"
    else:
        # The classifier may have had more to learn from than a probe, so like is compared with like.
        protocol, against = "linear", f"by a linear probe against the frozen {gain.reference}"
        if gain.reference == "untrained":
            protocol, against = "knn", "by kNN against an untrained network"
        gain = next(row for row in differences if (row.protocol, row.reference) == (protocol, gain.reference))
        finding = f"{_HELPED.get(direction(gain), 'Training did harm')}, {against}:"
    return " ".join(
        [opening, score, finding, f"{points(gain.value)} points ({interval(gain, points)}).", *_cautions(own)]
    )


def label_free_verdict(ranks: Mapping[str, float], width: int) -> str:
    return (
        "There are no labels to score on, so whether training helped is not known. The features' "
        f"effective rank went from {ranks['start']:.0f} to {ranks['trained']:.0f} of {width}; a rank near 1 "
        "would mean collapse, but a high one proves nothing. Look at the report's neighbours, "
        "or add a few labels with --labelled."
    )
