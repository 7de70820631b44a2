"""The faults of a rehearsal: which to stage, how to name them, and which of them happened."""

import math
from collections.abc import Sequence
from pathlib import Path

from nightrun.cluster.damage import fault_names
from nightrun.config.schema import FaultConfig

SHORTEST_FULL_SCRIPT = 8  # steps. A hang is found sooner after finished steps, from which its deadline is learnt.

_WHAT_HAPPENS = {
    "nan": "{who} gets a NaN in one gradient",
    "bitflip": "a bit flips in the weights of {who}",
    "corrupt": "the node of {who} starts to compute slightly wrong gradients",
    "oom": "{who} runs out of memory",
    "kill": "{who} is killed with SIGKILL",
    "hang": "{who} hangs, alive and stuck",
    "spin": "{who} spins in an endless loop",
    "freeze": "{who} is frozen with SIGSTOP",
    "slow": "{who} slows down",
    "crash": "{who} raises an error",
    "cut": "{who} loses its connections",
    "node_down": "the node of {who} goes down",
    "gpu_lost": "{who} loses its GPU (simulated)",
    "disk_full": "a save finds the disk full",
}
_MOMENTS = {"reduce": ", in the collective", "save": ", during the next save", "join": ", during the next recovery"}


def default_faults(*, steps: int, workers: int, nodes: int) -> list[FaultConfig]:
    """A kill, a hang and a lost GPU at the quarters of the run, as far as it has room for them."""
    if steps < SHORTEST_FULL_SCRIPT:
        return [FaultConfig(kind="kill", step=math.ceil(steps / 2), rank=workers - 1)]
    faults = [
        FaultConfig(kind="kill", step=steps // 4, rank=workers - 1),
        # Rank 0 has finished a step by then. A worker's first step, which may compile, has a far longer deadline.
        FaultConfig(kind="hang", step=steps // 2, rank=0),
    ]
    if nodes > 1:  # a run that loses its only node gives up, as it should
        faults.append(FaultConfig(kind="gpu_lost", step=3 * steps // 4, rank=workers - 1))
    return faults


def squeezed(faults: Sequence[FaultConfig], *, full_steps: int, steps: int) -> list[FaultConfig]:
    """If shortening the run would cut a fault off, each moves to the same share of the shorter run."""
    if not any(steps < fault.step <= full_steps for fault in faults):
        return list(faults)
    return [fault.model_copy(update={"step": math.ceil(fault.step * steps / full_steps)}) for fault in faults]


def describe_fault(fault: FaultConfig) -> str:
    who = "the saving worker" if fault.during == "save" else f"rank {fault.rank}"
    moment = "" if fault.kind == "disk_full" else _MOMENTS.get(fault.during, "")
    lasts = f", for {fault.lasts}" if fault.lasts else ""
    return f"step {fault.step:,}: {_WHAT_HAPPENS[fault.kind].format(who=who)}{moment}{lasts}"


def unfired(faults: Sequence[FaultConfig], run_dir: Path) -> list[FaultConfig]:
    """A worker claims a fault with a file before it fires it."""
    return [fault for name, fault in fault_names(faults).items() if not (run_dir / "drill" / f"{name}.fired").exists()]
