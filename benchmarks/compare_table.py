"""The paper's whole table on ``gems37``, then ``sensitivity`` and ``predict`` on the same images.

Run as ``python -m benchmarks.compare_table``. The reports stay in ``benchmarks/results``.
"""

from pathlib import Path

from benchmarks.harness import RESULTS, Ledger, data_root, timed_command
from fewsight.core.csv_text import write_csv
from fewsight.reporting.terminal import show_table
from fewsight.targets.classes import Classes
from fewsight.workflows.compare.result import CompareResult, probe_caption, probe_table
from fewsight.workflows.sensitivity.result import SensitivityResult, edit_table, edits_of


def main() -> None:
    ledger, gems, folder = Ledger("compare_table"), data_root() / "gems37", RESULTS / "gems37-compare"
    probes = [word for probe in Classes.comparison_heads for word in ("--probe", probe)]
    output, seconds = ledger.measure(
        "compare", lambda: timed_command("compare", gems, *probes, "--fit", "crop", "--out", folder)
    )
    compared = CompareResult.model_validate(output)
    for probe in Classes.comparison_heads:
        print(probe_caption(compared, probe))
        show_table(*probe_table(compared, probe, ["auc", "accuracy", "f1"]))
    print(f"{compared.summary}\n{seconds:.0f} s")

    command = ("sensitivity", gems, "--fit", "crop", "--out", RESULTS / "gems37-sensitivity")
    edited = SensitivityResult.model_validate(
        ledger.measure("sensitivity", lambda: timed_command(*command))[0]
    )
    for edit in edits_of(edited.results):
        print(edit)
        show_table(*edit_table(edited, edit))
    print(edited.summary)

    for name in ("gems37", "eurosat-sample"):
        data = gems if name == "gems37" else _satellite_sample()
        output, _ = ledger.measure(
            f"predict {name}", lambda data=data: timed_command("predict", folder, data)
        )
        flags = [row["unfamiliar"] for row in output["predictions"]]
        print(f"predict on {name}: {sum(flags)} of {len(flags)} flagged as unlike anything seen")


def _satellite_sample() -> Path:
    table = RESULTS / "eurosat-sample.csv"
    table.unlink(missing_ok=True)
    write_csv(
        table, ["path"], ([str(path)] for path in sorted((data_root() / "eurosat/test").glob("*/*"))[::100])
    )
    return table


if __name__ == "__main__":
    main()
