"""Making the tasks of one ``srun`` known to each other, as ``torchrun`` does for its processes."""

import os
import subprocess

from fewsight.core.errors import FewsightError
from fewsight.core.messages import say

ALONE = "To keep each task to itself, set WORLD_SIZE=1."
# Under the ports that Linux hands to outgoing connections.
_PORTS = range(15_000, 30_000)
_STEPS_OF_A_JOB = 97


def join_slurm_step() -> None:
    """Set the variables of ``torchrun`` from those of Slurm, if this process is one of a step's tasks."""
    variables = os.environ
    # A batch script has SLURM_NTASKS too, but runs once. In an interactive step, only one task has a shell.
    tasks = int(variables.get("SLURM_STEP_NUM_TASKS", "1"))
    if tasks == 1 or "WORLD_SIZE" in variables or "SLURM_PTY_PORT" in variables:
        return
    step = _STEPS_OF_A_JOB * int(variables["SLURM_JOB_ID"]) + int(variables["SLURM_STEP_ID"])
    variables.setdefault("MASTER_PORT", str(_PORTS[step % len(_PORTS)]))
    if "MASTER_ADDR" not in variables:
        variables["MASTER_ADDR"] = "127.0.0.1" if variables["SLURM_STEP_NUM_NODES"] == "1" else _first_node()
    variables.update(
        RANK=variables["SLURM_PROCID"], LOCAL_RANK=variables["SLURM_LOCALID"], WORLD_SIZE=str(tasks)
    )
    say(f"Dividing the work among the {tasks} tasks of this Slurm step, once all have started. {ALONE}")


def _first_node() -> str:
    command = ["scontrol", "show", "hostnames", os.environ["SLURM_STEP_NODELIST"]]
    try:
        return subprocess.run(command, capture_output=True, check=True, encoding="utf-8").stdout.split()[0]
    except (OSError, subprocess.CalledProcessError) as error:
        raise FewsightError(
            f"Cannot ask Slurm for the first node ({error}). Name it in MASTER_ADDR."
        ) from None
