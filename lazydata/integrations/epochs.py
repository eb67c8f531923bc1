"""What an epoch is for a trainer: how long, and in what order."""

from dataclasses import replace

from lazydata.base.errors import LazyDataError
from lazydata.feed.items import count_items
from lazydata.feed.tail import batches_by_rank
from lazydata.order.slots import ALONE, Consumer
from lazydata.order.stage import Stage
from lazydata.order.stages.mix import Mix
from lazydata.order.stages.read import sources_of
from lazydata.order.stages.shuffle import USUAL_WINDOW, Shuffle
from lazydata.order.stages.take import Take
from lazydata.order.stages.user_code import UserCode
from lazydata.order.versions import NEWEST_ORDER, ORDERS, is_known
from lazydata.plan.build import is_reordered, shuffled, tasks_of
from lazydata.plan.changing.matching import as_stored
from lazydata.plan.changing.stored_plan import stored_plan
from lazydata.plan.job import Job
from lazydata.plan.state import State, sound_state
from lazydata.tasks.joining import Pack


def has_equal_epochs(plan: Stage) -> bool:
    """Return whether all epochs have equally many items. For a mix, whole epochs would override the weights."""
    is_fixed = all(task._has_equal_epochs() for task in tasks_of(plan)) and len(sources_of(plan)) == 1
    stages = [stage for _, stage in plan.walk()]
    is_random = any(isinstance(stage, UserCode) and stage.with_key for stage in stages)
    return is_fixed and not is_random and not any(isinstance(stage, Pack) for stage in stages)


def epoch_steps(job: Job, ranks: int) -> int:
    """Return the number of steps in which all ranks together get as many items as an epoch has."""
    if job.budget.tokens:  # Only making the batches tells how many they are. Other epochs have about as many.
        epoch = replace(job, epochs=1, steps=None)
        start = epoch.start(Consumer(0, ranks)).of_consumer(ALONE)
        steps = max(batches_by_rank(epoch, start, ranks).values(), default=0)
    else:
        steps = -(-count_items(job.plan, job.order) // (job.budget.items * ranks))
    if not steps:
        raise LazyDataError("the stream is empty; check the files, the split and any filter")
    return steps


def training_plan(plan: Stage, state: State | None, order: int = NEWEST_ORDER) -> tuple[Stage, int]:
    """Return the plan and order version to train with.

    Trainers shuffle a dataset, so a new run shuffles what the user has not. A stored run goes on as it began.
    """
    if state is None:
        if is_known(order) and ORDERS[order].shuffles_for_trainers:
            plan = _shuffle_every_source(plan)
        return plan, order
    state = sound_state(state)
    stored = stored_plan(state["recipe"]["plan"])
    if is_reordered(stored):
        plan, _ = training_plan(plan, None, state["order"])
    return as_stored(plan, stored, state["order"]), state["order"]


def _shuffle_every_source(plan: Stage) -> Stage:
    """Return the plan with a shuffle above each part whose sources have none."""
    if isinstance(plan, Shuffle):
        return plan
    # A window above a schedule would bring later weights forward.
    has_schedule = any(isinstance(stage, Mix) and len(stage.schedule) > 1 for _, stage in plan.walk())
    if not is_reordered(plan) and (isinstance(plan, Take) or not has_schedule):
        return shuffled(plan, USUAL_WINDOW)
    return plan.with_inputs({name: _shuffle_every_source(stage) for name, stage in plan.inputs().items()})
