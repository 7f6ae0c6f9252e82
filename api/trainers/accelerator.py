"""An `Accelerator` whose models are compiled, and whose processes are the ranks with their own batches."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from accelerate import Accelerator, PartialState
from accelerate.data_loader import DataLoaderShard
from accelerate.scheduler import AcceleratedScheduler
from torch import Tensor, nn
from torch.utils.data import IterableDataset

from ...runtime.tensors.dtensors import whole_of
from ...runtime.tensors.parameters import rebind
from ..driver import loss_terms
from ..entry import no_sync, owner_of
from ..join import join
from ..state.checkpoint import load_checkpoint, save_checkpoint
from ..state.pretrained import whole_for_writers
from . import gathering
from .batch_ranks import BatchRanks
from .conflicts import require_plain_optimizer
from .loaders import RankLoader, can_split_rows, prepared_loader
from .models import ModelCompiler, require_shardable

# The subfolder of a trainer's checkpoint that `save_checkpoint` writes.
SHARDED = "sharded"


class ShardedScheduler(AcceleratedScheduler):
    """Steps once for each batch, where Accelerate's steps once for each process."""

    steps = 1

    def step(self, *args: Any, **kwargs: Any) -> None:
        repeats = self.steps if self.step_with_optimizer and self.gradient_state.sync_gradients else 1
        for _ in range(repeats):
            if self.scheduler.last_epoch < getattr(self.scheduler, "total_steps", float("inf")):
                super().step(*args, **kwargs)


class ShardedAccelerator(Accelerator):
    """What `adapt` mixes into an `Accelerator`."""

    compiler: ModelCompiler
    # A trainer sets these: whether no row may be seen twice, and rows keep the global batch's padding.
    splits_rows = pads_alike = False

    @property
    def ranks(self) -> BatchRanks:
        return self.compiler.ranks

    @property
    def num_processes(self) -> int:
        return sum(map(bool, self.ranks.shares))

    @property
    def process_index(self) -> int:
        return self.ranks.index

    # Preparing

    def prepare_model(self, model: Any, device_placement: Any = None, evaluation_mode: bool = False) -> Any:
        if next(model.parameters(), None) is None:
            return super().prepare_model(model, device_placement, evaluation_mode=True)
        require_shardable(model)
        is_compiled = self.compiler.has_compiled(model)
        # Accelerate's autocast goes around `forward` first, and so into the graph. DDP does not.
        super().prepare_model(model, device_placement=False, evaluation_mode=True)
        if not is_compiled:
            # Otherwise `unwrap_model` would put the uncompiled one back.
            vars(model).pop("_original_forward", None)
            self.compiler.compile(model, is_trained=not evaluation_mode)
            for optimizer in self._optimizers:
                rebind(optimizer.optimizer)
        return model

    def prepare_optimizer(self, optimizer: Any, device_placement: Any = None) -> Any:
        require_plain_optimizer(inner := getattr(optimizer, "optimizer", optimizer))
        rebind(inner)
        return super().prepare_optimizer(optimizer, device_placement=False)

    def prepare_scheduler(self, scheduler: Any) -> Any:
        prepared: Any = super().prepare_scheduler(scheduler)
        if type(prepared) is AcceleratedScheduler and not prepared.split_batches:
            prepared.__class__, prepared.split_batches = ShardedScheduler, True
            vars(prepared)["steps"] = self.ranks.count
        return prepared

    def prepare_data_loader(
        self, data_loader: Any, device_placement: Any = None, slice_fn_for_dispatch: Any = None
    ) -> Any:
        is_stock = not self.splits_rows and self.ranks.peer_count == 1
        if is_stock or getattr(data_loader, "_is_accelerate_prepared", False):
            return super().prepare_data_loader(data_loader, device_placement, slice_fn_for_dispatch)
        # Accelerate knows where a stream ends only if one rank sends all others their batches.
        splits_rows = self.splits_rows or isinstance(data_loader.dataset, IterableDataset)
        on_device = self.device_placement if device_placement is None else device_placement
        loader = prepared_loader(
            self,
            data_loader,
            self.ranks,
            on_device,
            splits_rows and can_split_rows(data_loader),
            self.pads_alike,
        )
        self._dataloaders.append(loader)
        return loader

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        return self.loader_like(dataloader, super().skip_first_batches(dataloader, num_batches))

    def loader_like(self, original: Any, derived: Any) -> Any:
        """A loader that Accelerate has built from the parts of one of ours."""
        is_ours = isinstance(original, RankLoader) and type(derived) is DataLoaderShard
        return RankLoader.of(derived, self.ranks) if is_ours else derived

    # A step

    @contextmanager
    def no_sync(self, model: Any) -> Iterator[None]:
        with no_sync(model) if owner_of(model) else super().no_sync(model):
            yield

    @contextmanager
    def join_uneven_inputs(self, joinables: Any, even_batches: bool | None = None) -> Iterator[None]:
        with ExitStack() as stack:
            for loader in self._dataloaders if even_batches is not None else ():
                if hasattr(sampler := loader.batch_sampler, "even_batches"):
                    stack.callback(setattr, sampler, "even_batches", sampler.even_batches)
                    sampler.even_batches = even_batches
            for model in [model for model in joinables if owner_of(model)]:
                stack.enter_context(join(model))
            yield

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        terms = loss_terms.current()
        loss = terms.before_backward(loss) if terms and terms.before_backward else loss
        with loss_terms.paused():
            super().backward(loss, **kwargs)

    # Values from all batches

    def gather(self, tensor: Any) -> Any:
        return gathering.gather(tensor, self.ranks)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        remainder = self.gradient_state.remainder if self.gradient_state.end_of_dataloader else 0
        return gathering.gather_for_metrics(input_data, self.ranks, use_gather_object, remainder)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        return gathering.reduce(tensor, self.ranks, reduction)

    def check_trigger(self) -> bool:
        is_set, self.flag_tensor = self.flag_tensor is not None and bool(self.flag_tensor), None
        return any(self.ranks.everyone.gather(is_set, "check the trigger"))

    @contextmanager
    def split_between_processes(self, inputs: Any, apply_padding: bool = False) -> Iterator[Any]:
        state, ranks = vars(PartialState()), self.ranks
        with ExitStack() as stack:
            before = {name: state[name] for name in ("num_processes", "process_index")}
            state.update(num_processes=ranks.count, process_index=ranks.index)
            try:
                own = stack.enter_context(super().split_between_processes(inputs, apply_padding))
            finally:
                state.update(before)
            yield own

    # Saving

    def get_state_dict(self, model: Any, unwrap: bool = True) -> dict[str, Any]:
        """Whole tensors in host memory, on the main process alone, as under FSDP."""
        wholes: dict[int, Any] = {}
        for value in (state := model.state_dict(keep_vars=True)).values():
            if isinstance(value, Tensor) and id(value) not in wholes:
                whole = whole_of(value)
                wholes[id(value)] = whole.cpu() if self.is_main_process else None
        return {k: wholes.get(id(value), value) for k, value in state.items()} if self.is_main_process else {}

    @contextmanager
    def _without_sharded_state(self, hooks: str, instead: Callable[..., None]) -> Iterator[None]:
        """A context in which Accelerate sees no model or optimizer, and calls `instead` as its only hook."""
        before = {name: getattr(self, name) for name in ("_models", "_optimizers", hooks)}
        vars(self).update({"_models": [], "_optimizers": [], hooks: {0: instead}})
        try:
            yield
        finally:
            vars(self).update(before)

    def _sharded_state(self) -> tuple[nn.Module, Any, dict[str, Any]]:
        first, *others = [optimizer.optimizer for optimizer in self._optimizers] or [None]
        module = self._models[0] if len(self._models) == 1 else nn.ModuleList(self._models)
        return module, first, {f"optimizer_{index}": other for index, other in enumerate(others, 1)}

    def save_state(self, output_dir: Any = None, safe_serialization: bool = True, **options: Any) -> Any:
        (module, optimizer, others), models = self._sharded_state(), list(self._models)
        hooks = list(self._save_model_state_pre_hook.values())

        def save(_models: object, _weights: object, folder: str) -> None:
            for hook in hooks:
                with whole_for_writers(module, self.is_main_process, "save_state"):
                    hook(list(models), [model.state_dict() for model in models], folder)
            save_checkpoint(Path(folder, SHARDED), module, optimizer, **others)

        with self._without_sharded_state("_save_model_state_pre_hook", save):
            folder = super().save_state(output_dir, safe_serialization, **options)
        self.ranks.everyone.gather(None, f"save to {folder}")
        return folder

    def load_state(self, input_dir: Any = None, load_kwargs: Any = None, **options: Any) -> None:
        (module, optimizer, others), models = self._sharded_state(), list(self._models)
        hooks = list(self._load_model_state_pre_hook.values())

        def load(_models: object, folder: str) -> None:
            for hook in hooks:
                hook(list(models), folder)
            load_checkpoint(Path(folder, SHARDED), module, optimizer, **others)

        if input_dir is not None and not Path(input_dir, SHARDED).expanduser().exists():
            # Accelerate saved it without `adapt`, so its tensors are whole.
            super().load_state(input_dir, load_kwargs, **options)
        else:
            with self._without_sharded_state("_load_model_state_pre_hook", load):
                super().load_state(input_dir, load_kwargs, **options)
        self.ranks.from_first_peer(None)


def adapt_accelerator(accelerator: Any, compiler: ModelCompiler) -> None:
    if not isinstance(accelerator, ShardedAccelerator):
        kind = type(accelerator)
        bases = (ShardedAccelerator,) if kind is Accelerator else (kind, ShardedAccelerator)
        accelerator.__class__ = type(kind.__name__, bases, {"__module__": kind.__module__})
    vars(accelerator)["compiler"] = compiler
    compiler.ranks.from_first_peer(None)
