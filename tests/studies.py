"""The smallest study that still trains."""

import textwrap

_TINY = """
data = "images"
budget = "4steps"
backbone = { size = 16, stages = [[8, 1], [16, 1]] }
optim.batch_size = 6
"""


def write_study(home, text):
    (home / "study.toml").write_text(_TINY + textwrap.dedent(text), encoding="utf-8")
    return home / "study.toml"
