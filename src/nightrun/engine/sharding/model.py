"""A model whose blocks get their weights from the other ranks as they run, and give up their gradients."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from nightrun.engine.backward import GradientSink
from nightrun.engine.interruption import OutOfStep, TaskFailedInPass
from nightrun.engine.sharding.mesh import Mesh
from nightrun.engine.sharding.schedule import Schedule
from nightrun.engine.sharding.weights import Bundle, is_view_of_absent_weight, shard_parameters, take_over_casts
from nightrun.engine.task import Loss, Task
from nightrun.engine.tasks.model_factory import ModelFactory
from nightrun.errors import TaskError
from nightrun.runtime.collectives import GroupError
from nightrun.runtime.control_client import Superseded
from nightrun.runtime.messages.reports import Phase

T = TypeVar("T")

_OTHER_BLOCKS = (
    "With sharding, every pass must call each of the task's `blocks()` once and in the same order, and this one did "
    "not. Leave out the blocks that are skipped, or set `train.sharding: none`."
)
_OTHER_SEGMENTS = (
    "With sharding, every pass must recompute the same blocks together, and this one did not. Checkpoint the same "
    "segments for every batch, or set `train.sharding: none`."
)
_OWN_BACKWARD = (
    "With sharding, a block's weights are whole only in the forward and the backward pass of the loss, and the task's "
    "`loss` differentiates through a block by itself. Set `train.sharding: none`."
)
_RETURNS_WEIGHT = (
    "With sharding, a weight is whole only while its block runs, and a block returns a view of one. Return a "
    "`clone()` of it, or set `train.sharding: none`."
)
_LATE_GRADIENT = (
    "With sharding, the backward pass must finish one block before the next, and a weight's gradient came after its "
    "block had been left. Compute all of `loss` on one device, or set `train.sharding: none`."
)


class ShardedModel:
    """Tells a `Schedule` how far the model has come. Every pass must run within `collective_passes`.

    Code that is not nightrun's own is *foreign*. It might fail on garbage, or compute several blocks again at once. So
    each of its gathers is confirmed, and a rank with no work runs it too, on a batch whose result is dropped.
    """

    def __init__(
        self, model: nn.Module, mesh: Mesh, task: Task, factory: ModelFactory, idle_loss: Callable[[], Loss]
    ) -> None:
        """The model's weights are unset afterwards. `idle_loss` makes a pass whose result is dropped."""
        config, self._mesh, self._idle_loss = task.run_context.config, mesh, idle_loss
        self._is_foreign = config.task is not None or factory.is_foreign(model)
        self.before_peak: Callable[[], None] = lambda: None  # frees memory before a pass needs the most
        self._schedule: Schedule | None = None
        self._take: GradientSink | None = None
        self._passes_left: int | None = None
        self._in_pass = self._has_work = self._in_backward = False
        self._warmed_up: set[bool] = set()  # whether with gradients, for each kind of idle pass that has run
        self._spans: list[list[int]] = []  # by block, where its nodes begin and end in autograd's numbering
        self._in_graph: set[int] = set()  # the blocks that have nodes in this backward pass
        self._not_yet_recomputed: set[int] = set()  # of the others
        # The gathers that recomputing several blocks together adds to the schedule, each as a position and a block.
        self._extra_gathers: list[tuple[int, int]] = []
        self._usual_extra_gathers: list[tuple[int, int]] | None = None

        half, blocks = config.train.precision == "bf16", list(task.blocks(model))
        inside = {block: list(block.parameters()) for block in blocks}
        head = [] if self._is_foreign or not blocks else factory.head_weights(model)
        names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
        weights = shard_parameters(model, factory.rounded_weights(model) if half else (), mesh)
        self.weights = {names[old]: weight.own_rows for old, weight in weights.items()}
        bundles = {block: Bundle([weights[each] for each in own], mesh) for block, own in inside.items()}
        elsewhere = {*head, *(each for own in inside.values() for each in own)}
        self._rest = Bundle([weight for old, weight in weights.items() if old not in elsewhere], mesh)
        self._head = Bundle([weights[each] for each in head], mesh)
        takes_casts = half and self._is_foreign and not (config.task and config.train.compile)
        self._frees_cached_casts = takes_casts and factory.recomputes_blocks  # as autograd then holds none of them
        if takes_casts:
            take_over_casts((layer for block in blocks for layer in block.modules()), weights.values())

        blocks = self._in_order_of_calls(bundles) if self._is_foreign and blocks else blocks
        self._blocks = [bundles.pop(block) for block in blocks]
        never_called = [weight for bundle in bundles.values() for weight in bundle.weights]
        self._rest = Bundle([*self._rest.weights, *never_called], mesh)
        self.block_count = len(blocks)
        for index, block in enumerate(blocks):
            self._surround(block, partial(self._before_block, index), partial(self._after_block, index))
        trained = (weight for weight in weights.values() if weight.is_trained)
        places = {weight: place for place, weight in enumerate(trained)}
        self.units: list[list[int]] = []  # the places of the weights that are summed together, in the order of summing
        self._unit_of: dict[Bundle, int] = {}
        for bundle in (self._head, *reversed(self._blocks), self._rest):
            if unit := [places[weight] for weight in bundle.weights if weight.is_trained]:
                self._unit_of[bundle] = len(self.units)
                self.units.append(unit)

    def _surround(self, block: Any, before: Callable[[], None], after: Callable[[Any], None]) -> ExitStack:
        """Call these around a block, outside any compiled code. Closing the result undoes it."""
        undo, compiled = ExitStack(), block._compiled_call_impl

        def before_hook(*_: Any) -> None:
            before()

        def after_hook(_block: nn.Module, _inputs: Any, outputs: Any) -> None:
            after(outputs)

        def call(*args: Any, **kwargs: Any) -> Any:
            before()
            after(outputs := compiled(*args, **kwargs))
            return outputs

        if compiled:  # `Module.compile` takes in hooks, and would make other graphs and so other bits
            block._compiled_call_impl = call
            undo.callback(setattr, block, "_compiled_call_impl", compiled)
            return undo
        # Foreign code may compile by itself. Ours need not import the compiler, which takes seconds.
        uncompiled: Any = torch.compiler.disable if self._is_foreign else lambda hook: hook
        undo.enter_context(block.register_forward_pre_hook(uncompiled(before_hook), prepend=True))
        undo.enter_context(block.register_forward_hook(uncompiled(after_hook)))
        return undo

    def _in_order_of_calls(self, bundles: dict[nn.Module, Bundle]) -> list[nn.Module]:
        """Learn the order from a pass with weights of zero, which needs no other rank."""
        called: list[nn.Module] = []

        def enter(block: nn.Module) -> None:
            called.append(block)
            bundles[block].fill_with_zeros()
            bundles[block].open()

        def leave(block: nn.Module, _: Any) -> None:
            bundles[block].free()

        self._rest.fill_with_zeros()
        self._rest.open()
        with ExitStack() as hooks, torch.no_grad(), self._warm_up_if_first(with_gradients=False):
            for block in bundles:
                hooks.enter_context(self._surround(block, partial(enter, block), partial(leave, block)))
            self._idle_loss()
        self._rest.free()
        if len(set(called)) < len(called):
            raise TaskError(_OTHER_BLOCKS)
        return called

    @contextmanager
    def collective_passes(self, idle: GradientSink | None, passes: int | None) -> Iterator[None]:
        """Wrap a rank's own passes. It then makes empty ones until every rank has finished.

        With `idle`, which takes no gradients for each unit of an empty pass, all the passes go backward too. Unless
        the number of `passes` is given, the ranks ask each other before each one.
        """
        schedule = Schedule(
            self._mesh,
            self._blocks,
            self._rest,
            self._head,
            goes_backward=idle is not None,
            confirms_each=self._is_foreign,
            hand_over=self._hand_over,
            after_move=self._after_move,
        )
        self._schedule, self._passes_left, failure = schedule, passes, None
        with self._mesh.shards.confirmed_together(self._mesh.waiting):
            try:
                self._in_pass = True
                schedule.begin(passes or 0)
                self._in_pass = False
                yield
                if self._in_pass:
                    raise TaskError(_OTHER_BLOCKS)
            except Exception as error:
                self._raise_if_out_of_step(failure := error)
            try:
                self._run_idle_passes(idle)
            except Exception as error:
                self._raise_if_out_of_step(error)
                raise
            schedule.end()
        self._schedule = None
        self._mesh.finish_side_work()
        if failure:
            try:
                raise failure
            finally:
                del failure  # its traceback holds this frame

    def _after_move(self) -> None:
        if self._passes.position == len(self._blocks) - 1:
            self.before_peak()
        if self._mesh.side_work:
            self._mesh.side_work.advance()

    def _raise_if_out_of_step(self, error: Exception) -> None:
        if isinstance(error, Superseded | GroupError):
            raise error
        if self._in_pass and isinstance(error, TaskError):
            raise TaskFailedInPass(str(error)) from None
        if self._in_pass:
            raise OutOfStep(f"{type(error).__name__}: {error}") from error

    def _run_idle_passes(self, idle: GradientSink | None) -> None:
        def take_nothing(_: Sequence[Tensor], unit: int) -> None:
            assert idle
            idle([], unit)

        while self._begin_pass(has_work=False):
            if not self._is_foreign:
                self._take = idle
                self._end_pass()
                continue
            with torch.set_grad_enabled(idle is not None), self._warm_up_if_first(with_gradients=idle is not None):
                objective = self.forward(self._idle_loss).total
                if idle:
                    self.backward(objective, take_nothing)

    def _warm_up_if_first(self, *, with_gradients: bool) -> AbstractContextManager[None]:
        """The first idle pass may load or compile kernels for its shape, so it counts as a warm-up."""
        is_first = with_gradients not in self._warmed_up
        self._warmed_up.add(with_gradients)
        return self._mesh.control.heartbeat.in_phase(Phase.WARMUP) if is_first else nullcontext()

    @property
    def _passes(self) -> Schedule:
        assert self._schedule, "a sharded model runs only within `collective_passes`"
        return self._schedule

    def _begin_pass(self, *, has_work: bool = True) -> bool:
        """Begin a pass, unless one is under way or no rank has any left."""
        if self._in_pass:
            return True
        if self._passes_left is not None:
            self._in_pass = self._passes_left > 0
            self._passes_left -= self._in_pass
            assert self._in_pass or not has_work, "there are more passes than were announced"
        else:
            with self._mesh.waiting(), torch.inference_mode(False):
                count = self._mesh.shards.sum(torch.tensor([int(has_work)]))
                self._mesh.shards.confirm()
            self._in_pass = bool(count)
            self._passes.expect(int(self._in_pass))
        self._spans, self._has_work = [], has_work
        return self._in_pass

    def _end_pass(self) -> None:
        self._passes.end_pass()
        self._in_pass, self._take = False, None

    def _hand_over(self, bundle: Bundle) -> None:
        if bundle in self._unit_of:
            assert self._take
            has_any = self._has_work or self._is_foreign
            gradients = [each.take_gradient() for each in bundle.weights if each.is_trained and has_any]
            self._take(gradients, self._unit_of[bundle])

    def forward(self, compute: Callable[[], T]) -> T:
        self._begin_pass()
        result = compute()
        if self._in_pass and len(self._spans) < len(self._blocks):
            raise TaskError(_OTHER_BLOCKS)
        if self._in_pass and not self._passes.goes_backward:  # the model has no blocks
            self._end_pass()
        return result

    def _before_block(self, index: int) -> None:
        if self._in_backward:
            self._before_recomputing(index)
            return
        self._begin_pass()
        if index != len(self._spans):  # this rank would hang, or compute with the wrong weights
            raise TaskError(_OTHER_BLOCKS)
        self._passes.go_to(index)
        self._spans.append([torch.autograd._get_sequence_nr()])

    def _after_block(self, index: int, outputs: Any) -> None:
        if self._in_backward:
            return
        schedule = self._passes
        self._spans[index].append(torch.autograd._get_sequence_nr())
        if self._frees_cached_casts:
            self._blocks[index].take_over_cached_casts()
        self._blocks[index].close(for_backward=schedule.goes_backward)
        if not schedule.goes_backward:  # the next pass may be under the same autocast
            torch.clear_autocast_cache()
        for output in tree_leaves(outputs) if self._is_foreign else ():
            if isinstance(output, Tensor) and is_view_of_absent_weight(output):
                raise TaskError(_RETURNS_WEIGHT)
            if isinstance(output, Tensor) and output.grad_fn:
                output.grad_fn.register_prehook(self._refuse_own_backward)
        if index == len(self._blocks) - 1:
            schedule.end_forward()
            if not schedule.goes_backward:
                self._end_pass()

    def _refuse_own_backward(self, _: Any) -> None:
        if not self._in_backward:
            raise TaskError(_OWN_BACKWARD)

    def backward(self, objective: Tensor, take: GradientSink) -> None:
        """Autograd runs its nodes newest first, so when it reaches a block's newest, the later blocks are done."""
        newest = _newest_nodes(objective, self._spans)
        for index, node in newest.items():
            node.register_prehook(partial(self._before_backward_of, index))
        self._not_yet_recomputed = set(range(len(self._blocks))) - newest.keys()
        self._take, self._in_backward, self._in_graph = take, True, set(newest)
        self._extra_gathers = []
        del newest
        if objective.requires_grad:
            objective.backward()
        self._in_backward = False
        self._check_extra_gathers(before=2 * len(self._blocks))
        self._usual_extra_gathers = self._extra_gathers
        left = self._blocks[self._backward_position(0) - self._passes.position + 1 :]  # their gradients have gone
        if self._is_foreign and any(weight.has_gradient() for block in left for weight in block.weights):
            raise TaskError(_LATE_GRADIENT)
        self._end_pass()

    def _backward_position(self, index: int) -> int:
        return 2 * len(self._blocks) - 1 - index

    def _before_backward_of(self, index: int, _: Any) -> None:
        self._check_extra_gathers(before=self._backward_position(index))
        self._passes.go_to(self._backward_position(index))

    def _check_extra_gathers(self, *, before: int) -> None:
        """Refuse to go on to a position with other gathers than the last pass made, as the other ranks make those."""
        made, usual = self._extra_gathers, self._usual_extra_gathers
        if usual is not None and (made != usual[: len(made)] or any(at < before for at, _ in usual[len(made) :])):
            raise TaskError(_OTHER_SEGMENTS)

    def _before_recomputing(self, index: int) -> None:
        """Activation checkpointing calls a block again, perhaps as the first of several."""
        schedule, position = self._passes, self._backward_position(index)
        if position < schedule.position:
            raise TaskError(_OTHER_BLOCKS)
        if index not in self._in_graph:  # the reentrant kind, whose blocks have no nodes until now
            last = max((each for each in self._not_yet_recomputed if each >= index), default=index)
            self._before_backward_of(last, None)
            self._not_yet_recomputed.discard(index)
        if not self._blocks[index].is_open:
            self._extra_gathers.append((schedule.position, index))
            self._check_extra_gathers(before=schedule.position)
            schedule.open(self._blocks[index])


def _newest_nodes(objective: Tensor, spans: Sequence[Sequence[int]]) -> dict[int, Any]:
    """Return, by the index of its span, the newest node in each that the backward pass will reach."""
    bounds = [bound for span in spans for bound in span]
    pending: list[Any] = [objective.grad_fn] if objective.grad_fn else []
    seen = {None, *pending}
    newest: dict[int, tuple[int, Any]] = {}
    while pending:
        number = (node := pending.pop())._sequence_nr()
        index, is_inside = divmod(bisect_right(bounds, number), 2)
        if is_inside and number > newest.get(index, (-1,))[0]:
            newest[index] = number, node
        for earlier, _ in node.next_functions:
            if earlier not in seen:
                seen.add(earlier)
                pending.append(earlier)
    return {index: node for index, (_, node) in newest.items()}
