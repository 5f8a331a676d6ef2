"""Runs us and the peer in turns, and prints the ratio with its spread, memory, and the share of the ceiling.

Each side has a process of its own, with the same allocator settings, and is warmed up first. Before the
turns the peer tries each of its options, one at a time, and keeps what is quicker. ``TURNS`` in the
environment sets their number.
"""

import os
import statistics
import sys
from functools import partial
from typing import Any

from benchmarks.harness import Ledger, data_root, verdict
from benchmarks.speed.sides import Side, matrix_ceiling
from benchmarks.speed.works import WORKS

TURNS = int(os.environ.get("TURNS", "5"))


def best_options(name: str) -> dict[str, Any]:
    choices = WORKS[name].peer_options
    best = {key: values[0] for key, values in choices.items()}
    if not choices:
        return best
    with Side(name, "peer") as peer:

        def speed(options: dict[str, Any]) -> float:
            peer.do("warm-up", options)
            return peer.do("trial", options)["per_second"]

        record = speed(best)
        for key, values in choices.items():
            for value in values[1:]:
                if (tried := speed(best | {key: value})) > record:
                    record, best = tried, best | {key: value}
    return best


def take_turns(name: str, options: dict[str, Any]) -> dict[str, Any]:
    with Side(name, "ours") as ours, Side(name, "peer") as peer:
        ours.do("warm-up"), peer.do("warm-up", options)
        turns = [(ours.do("turn", turn=turn), peer.do("turn", options, turn)) for turn in range(TURNS)]
    return {
        "ours": [own for own, _ in turns],
        "peer": [other for _, other in turns],
        "ceiling": matrix_ceiling(),
    }


def line(name: str, options: dict[str, Any], found: dict[str, Any]) -> str:
    ours, peer = found["ours"], found["peer"]
    ratios = [own["per_second"] / other["per_second"] for own, other in zip(ours, peer, strict=True)]
    ratio, target = statistics.median(ratios), WORKS[name].target
    speeds = [statistics.median(turn["per_second"] for turn in side) for side in (ours, peer)]
    memory = [max(turn["bytes"] for turn in side) / 2**30 for side in (ours, peer)]
    ceiling = found["ceiling"][ours[0]["precision"]]
    return (
        f"{name}: {ratio:.2f} times ({min(ratios):.2f} to {max(ratios):.2f}), target {target:.3g}: "
        f"{verdict(ratio >= target)}\n  {speeds[0]:,.1f} against {speeds[1]:,.1f} a second; "
        f"{memory[0]:.2f} against {memory[1]:.2f} GiB; {speeds[0] * ours[0]['flops'] / ceiling:.0%} of "
        f"{ceiling / 1e9:.0f} GFLOP/s in {ours[0]['precision']}; peer's options {options}"
    )


def main() -> None:
    data_root()
    if unknown := set(sys.argv[1:]) - WORKS.keys():
        sys.exit(f"There is no work {', '.join(unknown)}. Choose from {', '.join(WORKS)}.")
    for name in sys.argv[1:] or WORKS:
        ledger = Ledger(f"speed/{name}")
        options = ledger.measure("options", partial(best_options, name))
        print(line(name, options, ledger.measure("turns", partial(take_turns, name, options))), flush=True)


if __name__ == "__main__":
    main()
