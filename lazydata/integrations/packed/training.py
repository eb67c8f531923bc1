"""When the trainers call `accept_packed`, and the ways of training that no probe on one process could vouch for."""

import warnings
from collections.abc import Iterable
from typing import Any

from transformers.integrations import is_deepspeed_zero3_enabled

from lazydata.base.errors import LazyDataError
from lazydata.integrations.packed.accepting import (
    accept_packed,
    is_accepted,
    obstacle_to_probe,
    transformers_models,
    without_adapter,
)
from lazydata.integrations.packed.hooks import needs_gpu, without_bounds
from lazydata.integrations.packed.seq2seq import SEGMENT_KEYS
from lazydata.order.stage import Stage
from lazydata.plan.build import tasks_of
from lazydata.stream import Stream
from lazydata.tasks.isolation import BATCH_KEYS, POSITIONS
from lazydata.tasks.task import Task

# Attributes of a Trainer.
_WAITING = "_lazydata_probe_is_due"
_KEYS = "_lazydata_packing_keys"


def accept_for_trainer(trainer: Any, plan: Stage) -> None:
    """Accept a Trainer's model if the plan packs. One that cannot run yet waits for `ready_for_model`."""
    if not (tasks := _packing_tasks([plan])):
        return
    # Context parallelism replaces every mask by a causal one. Both cut each row up, and leave the bounds as they are.
    if trainer.get_cp_size() > 1 or trainer.get_sp_size() > 1:
        raise LazyDataError(
            "packed documents would see each other under context or sequence parallelism; "
            "turn that off, or build without pack=True or isolate=True"
        )
    if not (models := _models_for(trainer.model, tasks)):
        _warn_of_unknown_model(trainer.model)
        return
    setattr(trainer, _KEYS, (POSITIONS, *BATCH_KEYS, *SEGMENT_KEYS))
    if not all(map(is_accepted, models)):
        # Under FSDP, all ranks but the first may hold empty weights until the model is wrapped.
        if trainer.is_fsdp_enabled or is_deepspeed_zero3_enabled() or not all(map(_can_run, models)):
            setattr(trainer, _WAITING, True)
        else:
            accept_packed(trainer.model)


def ready_for_model(trainer: Any, batch: Any) -> Any:
    """Return a batch as the Trainer's wrapped model must get it. Before the first one, run a probe that has waited."""
    if getattr(trainer, _WAITING, False):
        accept_packed(trainer.model_wrapped)
        setattr(trainer, _WAITING, False)
    return without_bounds(batch) if trainer.args.n_gpu > 1 and packing_keys(trainer) else batch


def packing_keys(trainer: Any) -> tuple[str, ...]:
    """Return the keys that the hooks of a Trainer's model read, whether or not its signature names them."""
    return getattr(trainer, _KEYS, ())


def accept_in_module(module: Any, streams: Iterable[Stream | None], *, may_wait: bool = False) -> None:
    """Accept each transformers model in a LightningModule if a stream packs.

    With `may_wait`, models that do not exist or cannot run yet are left for a later call.
    """
    if not (tasks := _packing_tasks(stream._plan for stream in streams if stream is not None)):
        return
    models = _models_for(module, tasks)
    if not models and not may_wait:
        _warn_of_unknown_model(module)
    for model in models:
        if not is_accepted(model) and (_can_run(model) or not may_wait):
            accept_packed(model)


def _packing_tasks(plans: Iterable[Stage]) -> list[Task]:
    return [task for plan in plans for task in tasks_of(plan) if task.layout.isolate or _packs_two_sides(task)]


def _packs_two_sides(task: Task) -> bool:
    return any(padding.column in SEGMENT_KEYS for padding in task.layout.others)


def _models_for(module: Any, tasks: list[Task]) -> list[Any]:
    """Return the transformers models in a module, unless none of them is of the kind that a task packs for."""
    models = transformers_models(module)
    kinds = {bool(without_adapter(model).config.is_encoder_decoder) for model in models}
    for task in tasks:
        if models and _packs_two_sides(task) not in kinds:
            kind = "a T5 or mT5" if _packs_two_sides(task) else "an encoder or a decoder"
            raise LazyDataError(
                f"{type(task).__name__} packs for {kind}, which {type(models[0]).__name__} is not; "
                "build without pack=True or isolate=True"
            )
    return models


def _can_run(model: Any) -> bool:
    inner = without_adapter(model)
    return not obstacle_to_probe(inner) and not (needs_gpu(inner.config) and inner.device.type == "cpu")


def _warn_of_unknown_model(module: Any) -> None:
    warnings.warn(
        f"{type(module).__name__} holds no transformers model, so lazydata cannot test that it keeps packed documents "
        "apart. Its own attention must go by the batch's position_ids or segment ids",
        stacklevel=3,
    )
