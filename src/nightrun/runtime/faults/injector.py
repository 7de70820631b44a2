"""Fault injection for drills. A worker really does each fault to itself, and the supervisor is never told."""

import math
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
import xxhash
from torch import Tensor

from nightrun.config import Config
from nightrun.config.schema import FaultConfig
from nightrun.runtime.collectives import Group
from nightrun.runtime.collectives.sockets import shut_down, tcp_connections
from nightrun.runtime.faults.damage import Damage, fault_names
from nightrun.store.history import SettingsHistory

_SLOWDOWN = 5
_MOMENTS = {"disk_full": "save", "nan": "gradient", "bitflip": "compute"}
_DATA_FILE = "__0_0.distcp"


def _moment_of(fault: FaultConfig) -> str:
    if fault.kind == "oom" and fault.during == "compute":
        return "gradient"
    if fault.kind == "bitflip" and fault.during in ("audit", "reference"):
        return fault.during
    return _MOMENTS.get(fault.kind, fault.during)


class FaultInjector:
    """Fires the config's `faults`. The engine calls it at each moment at which one can happen."""

    def __init__(self, config: Config, node: str) -> None:
        self.history = SettingsHistory(())  # of the group that the worker serves
        self._damage = Damage(config.run_dir, node)
        # No two broken nodes are wrong in the same way.
        self._wrong_factor = 1 + 2**-10 + xxhash.xxh32_intdigest(node.encode()) % 4096 * 2**-22
        self._shortage = Damage(config.run_dir, "every-node")
        self._lasting_ooms = {
            name: fault for name, fault in fault_names(config.faults).items() if fault.kind == "oom" and fault.lasts
        }
        self._slow_until = 0.0
        self._may_corrupt = any(fault.kind == "corrupt" for fault in config.faults)
        self._waiting = fault_names(config.faults)

    def _due(self, moment: str, step: int, place: tuple[int, int] | None) -> Iterator[FaultConfig]:
        rank, size = place or (0, 1)

        def is_now(fault: FaultConfig) -> bool:
            possible = fault.kind != "cut" or size > 1
            return _moment_of(fault) == moment and step >= fault.step and fault.rank % size == rank and possible

        for name, fault in self._lasting_ooms.items():
            if is_now(fault) and self._shortage.has(self._at_this_size(name, step)):
                yield fault
        for name, fault in list(self._waiting.items()):
            if is_now(fault):
                self._waiting.pop(name, None)
                if self._damage.claim(name):
                    if fault.kind == "oom" and fault.lasts:
                        self._shortage.inflict(self._at_this_size(name, step), fault.lasts.value)
                    yield fault

    def _at_this_size(self, fault: str, step: int) -> str:
        """Name an `oom` by the microbatch size too, so that it hits whoever has the rank until that is smaller."""
        return f"{fault}-{self.history.settings_after(step).microbatch_size}"

    def inject(self, moment: str, step: int, group: Group, tensors: Sequence[Tensor]) -> None:
        for fault in self._due(moment, step, (group.rank, group.size)):
            self._fire(fault, tensors)

    def inject_into_gradients(self, gradients: list[Tensor], step: int, group: Group, *, in_audit: bool) -> None:
        if not in_audit:
            self.inject("gradient", step, group, gradients)
        gradients[-1] = self.corrupted(gradients[-1])

    def corrupted(self, result: Tensor) -> Tensor:
        """Return a result as this node computes it, which is wrong while a `corrupt` fault lasts."""
        if not (self._may_corrupt and self._damage.has("corrupt")):
            return result
        return result.to(torch.promote_types(result.dtype, torch.float32)) * self._wrong_factor

    def inject_at_rank(self, moment: str, step: int, rank: int, size: int) -> None:
        for fault in self._due(moment, step, (rank, size)):
            self._fire(fault)

    @contextmanager
    def around_save(self, step: int, folder: Path) -> Iterator[None]:
        """Fire a save's faults on whichever worker saves, after its files are written and before the commit."""
        faults = list(self._due("save", step, None))
        if any(fault.kind == "disk_full" for fault in faults):
            (folder / _DATA_FILE).symlink_to("/dev/full")
        yield
        for fault in faults:
            self._fire(fault)

    @contextmanager
    def slowed(self) -> Iterator[None]:
        """Make the block take several times as long while a `slow` fault lasts."""
        began = time.monotonic()
        yield
        if began < self._slow_until:
            time.sleep((_SLOWDOWN - 1) * (time.monotonic() - began))

    def _fire(self, fault: FaultConfig, tensors: Sequence[Tensor] = ()) -> None:
        lasts = fault.lasts.value if fault.lasts else math.inf
        match fault.kind:
            case "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            case "freeze":
                os.kill(os.getpid(), signal.SIGSTOP)
            case "hang":
                threading.Event().wait()
            case "spin":
                while True:
                    pass
            case "slow":
                self._slow_until = time.monotonic() + lasts
            case "crash":
                raise RuntimeError("a rehearsed error")
            case "nan":
                tensors[0].view(-1)[0] = math.nan
            case "bitflip":
                tensors[len(tensors) // 2].detach().view(torch.int32).view(-1)[0] ^= 1 << 12
            case "corrupt":
                self._damage.inflict("corrupt", lasts)
            case "oom":
                tensors[0].new_empty(1 << 55) if tensors else torch.empty(1 << 55)
            case "cut":
                shut_down(tcp_connections())  # this cuts off its peers only, as the channel to its agent is not TCP
            case "node_down":
                if fault.lasts:
                    self._damage.inflict("node_down", lasts)
                os.kill(os.getppid(), signal.SIGKILL)  # this worker's agent, which takes its workers with it
                os.kill(os.getpid(), signal.SIGKILL)
            case "gpu_lost":
                self._damage.inflict("gpu_lost", lasts)
                with self._damage.kernel_log.open("a") as log:
                    log.write(f"NVRM: Xid (PCI:0000:05:00): 79, pid={os.getpid()}, GPU has fallen off the bus.\n")
                print("CUDA error: unspecified launch failure", file=sys.stderr, flush=True)
                os._exit(1)
