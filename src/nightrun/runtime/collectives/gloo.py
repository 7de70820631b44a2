"""Collectives over gloo, for workers on CPUs and for workers that share a GPU."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from concurrent.futures import wait as wait_for
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import AllgatherOptions

from nightrun.runtime.collectives.sockets import Connection, shut_down, tcp_connections
from nightrun.runtime.collectives.transport import JOIN_POLL_SECONDS, GroupError, RelayedStore, Transport, with_timeout
from nightrun.runtime.control_client import POLL_SECONDS, ControlClient

_SLICE = timedelta(seconds=POLL_SECONDS)


class _Call(NamedTuple):
    work: Any
    deliver: Callable[[], object]  # puts the result where the caller expects it


def _on_host(tensor: Tensor) -> Tensor:
    """gloo has only some collectives for CUDA tensors, so all of them go through host memory."""
    return tensor.cpu()


def _copy_back(tensor: Tensor, staged: Tensor) -> Callable[[], object]:
    return lambda: staged is tensor or tensor.copy_(staged)


class GlooTransport:
    """gloo cannot abort a call, so an abandoned one is left behind and its connections are cut.

    A gloo call that loses a peer always fails, so its results need no confirmation.
    """

    connects_lazily = needs_confirmation = False

    def __init__(
        self, control: ControlClient, rank: int, size: int, device: torch.device, parent: Transport | None
    ) -> None:
        self._control, self._rank, self._size = control, rank, size
        self._held: list[Any] = []  # the backend and its store; whoever drops them last may have to wait
        self._connections: set[Connection] = set()
        self._unfinished_calls = 0

    def connect(self, store: RelayedStore) -> None:
        earlier = tcp_connections()
        joined: Future[list[Any]] = Future()

        def join() -> None:
            try:
                options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
                options._devices = [dist.ProcessGroupGloo.create_device(hostname=self._control.placement.host)]
                options._timeout = timedelta(seconds=10 + self._size / 10)  # to connect, once every address is known
                joined.set_result([dist.ProcessGroupGloo(store, self._rank, self._size, options), store])
            except Exception as error:
                joined.set_exception(GroupError.caused_by(error))

        threading.Thread(target=join, name="join", daemon=True).start()
        while not joined.done():
            self._control.check()
            wait_for([joined], timeout=JOIN_POLL_SECONDS)
        self._held = joined.result()
        self._connections = tcp_connections() - earlier

    def describe(self, *, spans_machines: bool) -> str:
        return "gloo"

    def start_sum(self, tensor: Tensor) -> _Call:
        staged = _on_host(tensor)
        return _Call(self._start("allreduce", [staged], dist.AllreduceOptions()), _copy_back(tensor, staged))

    def start_max(self, tensor: Tensor) -> _Call:
        staged = _on_host(tensor)
        work = self._start("allreduce", [staged], dist.AllreduceOptions(), reduceOp=dist.ReduceOp.MAX)
        return _Call(work, _copy_back(tensor, staged))

    def start_broadcast(self, tensor: Tensor, source: int) -> _Call:
        staged = _on_host(tensor)
        work = self._start("broadcast", [staged], dist.BroadcastOptions(), rootRank=source)
        return _Call(work, _copy_back(staged if source == self._rank else tensor, staged))

    def start_all_gather(self, by_rank: Sequence[Tensor]) -> _Call:
        """The tensors travel as one, since each call costs a trip round the ring. They may be of several types."""
        by_rank = [each.view(torch.uint8) for each in by_rank]
        sent = _on_host(torch.cat([each[self._rank] for each in by_rank]))
        received = sent.new_empty(self._size, len(sent))

        def deliver() -> None:
            for tensor, part in zip(by_rank, received.split([each.shape[1] for each in by_rank], 1), strict=True):
                tensor.copy_(part)

        return _Call(self._start("_allgather_base", received.view(-1), sent, AllgatherOptions()), deliver)

    def start_reduce_scatter(self, mine: Tensor, by_rank: Tensor) -> _Call:
        """gloo's own reduce-scatter is a whole all-reduce and cannot be polled, so each rank adds up its own rows."""
        received = torch.empty_like(by_rank, device="cpu")
        work = self._start("alltoall_base", received, _on_host(by_rank), [], [], dist.AllToAllOptions())
        return _Call(work, lambda: torch.sum(received.to(mine.device), 0, dtype=mine.dtype, out=mine))

    def start_all_to_all(self, received: Tensor, sent: Tensor, from_each: list[int], to_each: list[int]) -> _Call:
        staged = _on_host(received)
        work = self._start("alltoall_base", staged, _on_host(sent), from_each, to_each, dist.AllToAllOptions())
        return _Call(work, _copy_back(received, staged))

    def start_pass_on(self, received: Tensor, sent: Tensor, to: int, source: int) -> _Call:
        """gloo's send and receive cannot be polled. Empty parts cost little, as all its ranks are connected anyway."""
        from_each, to_each = ([len(sent) * (rank == peer) for rank in range(self._size)] for peer in (source, to))
        return self.start_all_to_all(received, sent, from_each, to_each)

    def _start(self, name: str, *arguments: Any, **options: Any) -> Any:
        """Start the backend's call of this name. The last of `arguments` is its options object."""
        with_timeout(arguments[-1], **options)
        self._unfinished_calls += 1
        try:
            return getattr(self._held[0], name)(*arguments)
        except RuntimeError as error:
            raise GroupError.caused_by(error) from None

    def wait(self, calls: Sequence[_Call], *, confirm: bool) -> None:
        for work, deliver in calls:
            while not _has_ended(work):
                self._control.check()
            try:
                work.wait()
            except RuntimeError as error:
                raise GroupError.caused_by(error) from None
            self._unfinished_calls -= 1
            deliver()

    def close(self) -> None:
        """Drop the backend in another thread, because its destructor waits for calls that may never end."""
        held, self._held = self._held, []

        def release() -> None:
            if self._unfinished_calls:  # two survivors' abandoned calls could otherwise wait for each other for hours
                shut_down(self._connections)
            del held[0]  # the backend must go before its store
            held.clear()

        if held:
            threading.Thread(target=release, name="leave", daemon=True).start()


def _has_ended(work: Any) -> bool:
    try:
        return bool(work.wait(_SLICE))
    except RuntimeError:  # the slice of time is over, or the call has failed
        return bool(work.is_completed())
