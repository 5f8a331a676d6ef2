"""The tables and page of ``scaling``."""

from pathlib import Path

from fewsight.reporting.page import figure_uri, save_figure, write_report
from fewsight.reporting.privacy import for_sharing
from fewsight.reporting.scaling_figures import figure_of, scaling_panels
from fewsight.reporting.scaling_record import RESULT_FILE, Agreement, ScalingResult
from fewsight.reporting.stored import read_record
from fewsight.reporting.tables import TextTable, compact


def _digits(value: float, count: int) -> str:
    rounded = f"{value:.{count}g}"
    return f"{float(rounded):,g}" if abs(value) < 1e6 else rounded


def parameter_table(result: ScalingResult) -> TextTable:
    rows = []
    for fit in result.every_fit:
        for name, value in fit.parameters.items():
            ends = fit.intervals.get(name)
            note = "not identified" if name in fit.unidentified else "" if ends else "held fixed"
            between = " to ".join(_digits(end, 3) for end in ends or ())
            rows.append([fit.law, name, _digits(value, 4), between, note])
    return TextTable(["law", "parameter", "value", "95% interval", "note"], rows)


def agreement_table(result: ScalingResult) -> TextTable:
    def cells(found: Agreement) -> list[str]:
        correlations = [
            "undefined" if each is None else f"{each:.3f}" for each in (found.pearson, found.spearman)
        ]
        mse = f"{found.mse:.3g} ({found.mse_low:.2g} to {found.mse_high:.2g})"
        return [str(found.runs), mse, f"{found.baseline_mse:.3g}", *correlations]

    rows = [
        [fit.law, name, *cells(found)]
        for fit in result.every_fit
        for name, found in (("all", fit.agreement), ("train", fit.train), ("held out", fit.test))
        if found
    ]
    return TextTable(
        ["law", "runs", "n", "MSE (95% interval)", "MSE of the mean", "linear r", "rank r"], rows
    )


def forecast_table(result: ScalingResult) -> TextTable:
    rows = [
        [
            fit.law,
            ", ".join(f"{name} {compact(value)}" for name, value in each.run.items()),
            f"{each.value:.4g}",
            f"{each.low:.4g} to {each.high:.4g}",
            f"outside the fitted {', '.join(each.outside)}" * bool(each.outside),
        ]
        for fit in result.fits
        for each in fit.predictions
    ]
    return TextTable(["law", "planned run", "predicted", "95% interval", "caution"], rows)


def draw(folder: Path, shareable: bool = False) -> Path:
    result = read_record(folder / RESULT_FILE, ScalingResult)
    if shareable:
        result = for_sharing(result)
    sections = []
    for number, (series, part) in enumerate(result.by_series().items(), start=1):
        shown = {}
        for name, panels in scaling_panels(part).items():
            if not shareable:
                save_figure(figure_of(panels), folder / "figures" / (f"{name}-{number}" if series else name))
            shown[name] = [figure_uri(figure_of([panel])) for panel in panels]
        sections.append(
            {
                "name": series,
                "result": part,
                "parameters": parameter_table(part),
                "agreement": agreement_table(part),
                "forecasts": forecast_table(part),
                "figures": shown,
            }
        )
    return write_report(folder, "scaling.html", shareable, result=result, sections=sections)
