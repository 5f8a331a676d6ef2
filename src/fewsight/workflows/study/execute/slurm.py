"""Runs cells as Slurm job arrays, through submitit."""

import shutil
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fewsight.core.errors import FewsightError
from fewsight.core.extras import require_extra
from fewsight.core.files import read_json
from fewsight.core.messages import say
from fewsight.core.outputs import write_json
from fewsight.workflows.study.spec import SlurmConfig

_LARGEST_ARRAY = 1000
_MOST_TIMEOUTS = 1000
_LONGEST_PAUSE = 30.0


@dataclass(frozen=True)
class _CellJob:
    """What submitit pickles and calls on a node."""

    work: Callable[[str], None]
    key: str

    def __call__(self) -> None:
        import submitit

        if submitit.JobEnvironment().num_tasks > 1:
            submitit.helpers.TorchDistributedEnvironment().export(
                set_cuda_visible_devices=False, overwrite=True
            )
        self.work(self.key)

    def checkpoint(self) -> Any:
        """Tell submitit to requeue this job at pre-emption or the time limit. The cell then resumes."""
        import submitit

        return submitit.helpers.DelayedSubmission(self)


def check_slurm() -> None:
    """Raise an error if jobs cannot be submitted from this machine."""
    require_extra("slurm", "--executor slurm")
    if lacking := [name for name in ("sbatch", "srun", "squeue") if shutil.which(name) is None]:
        raise FewsightError(
            f"Slurm's {lacking[0]} is not on this machine. Start from a login node, or use --executor local."
        )


def _queued() -> set[str] | None:
    """Return the jobs that are waiting or running, or ``None`` if the controller does not answer."""
    found = subprocess.run(
        ["squeue", "--me", "--all", "--array", "--noheader", "--format=%i"], capture_output=True, text=True
    )
    return None if found.returncode else set(found.stdout.split())


def run_on_slurm(
    keys: Sequence[str],
    work: Callable[[str], None],
    config: SlurmConfig,
    folder: Path,
    ended: Callable[[str, str], None],
) -> None:
    """Submit a job for each key, and call ``ended`` as each leaves the queue.

    Jobs outlive this command. Started again, it waits for those that are still queued.
    """
    queued = _queued()
    if queued is None:
        raise FewsightError(
            "Slurm's controller does not answer. Check it with `sinfo`, and repeat the command."
        )
    record = folder / "jobs.json"
    earlier = read_json(record) if record.exists() else {}
    jobs = {key: job for key, job in earlier.items() if job in queued}
    new = [key for key in keys if key not in jobs]
    for start in range(0, len(new), _LARGEST_ARRAY):
        array = new[start : start + _LARGEST_ARRAY]
        jobs |= zip(array, _submit([_CellJob(work, key) for key in array], config, folder), strict=True)
        write_json(record, jobs)
    say(f"{len(keys)} cells are queued, {len(new)} of them newly. They go on if this command is stopped.")
    left = {key: jobs[key] for key in keys}
    began = time.monotonic()
    while left:
        time.sleep(min(_LONGEST_PAUSE, 1 + (time.monotonic() - began) / 100))
        queued = _queued()
        if queued is not None:
            for key in [key for key, job in left.items() if job not in queued]:
                ended(key, f"Slurm job {left.pop(key)} ended early; its log is in {folder}")


def _submit(jobs: list[_CellJob], config: SlurmConfig, folder: Path) -> list[str]:
    import submitit

    executor = submitit.SlurmExecutor(folder, max_num_timeout=_MOST_TIMEOUTS)
    optional = {
        "partition": config.partition,
        "account": config.account,
        "gpus_per_node": config.gpus_per_node,
        "mem": config.memory,
        "setup": list(config.setup),
    }
    executor.update_parameters(
        job_name="fewsight",
        time=config.minutes,
        nodes=config.nodes,
        ntasks_per_node=config.tasks_per_node,
        cpus_per_task=config.cpus_per_task,
        array_parallelism=config.at_once,
        # Otherwise the other tasks would wait for one that has died, until the time limit.
        srun_args=["--kill-on-bad-exit=1"],
        additional_parameters={"requeue": True, **config.options},
        **{name: value for name, value in optional.items() if value},
    )
    try:
        return [job.job_id for job in executor.submit_array(jobs)]
    except submitit.core.utils.FailedJobError as error:
        raise FewsightError(
            f"Slurm refused the jobs: {' '.join(str(error).split())}. Check the study's [slurm] table."
        ) from None
