"""A plan as the chain of calls that makes it. Nothing is opened, and no credential shows."""

from lazydata.build import Build
from lazydata.order.mix import Mix
from lazydata.order.read import Read
from lazydata.order.rowwise import Filter, Holdout, Map
from lazydata.order.shuffle import Shuffle
from lazydata.order.stage import Stage

_BRANCHES_SHOWN = 6


def expression(stage: Stage) -> str:
    if isinstance(stage, Read):
        return f"source({stage.source.name!r})"
    if isinstance(stage, Mix):
        return _mix(stage)
    return expression(stage.inputs()[""]) + _verb(stage)


def _mix(mix: Mix) -> str:
    weights = mix.schedule[0]
    if len(weights) == 1:
        return expression(*mix.branches.values())
    named = list(zip(mix.branches.items(), weights, strict=True))
    parts = [f"{name!r}: {weight:.3g} * {expression(branch)}" for (name, branch), weight in named[:_BRANCHES_SHOWN]]
    parts += [f"and {len(named) - _BRANCHES_SHOWN} more"] * (len(named) > _BRANCHES_SHOWN)
    parts += ["by='tokens'"] * mix.by_tokens
    parts += [f"weights change at {list(mix.schedule)[1:]}"] * (len(mix.schedule) > 1)
    return f"mix({', '.join(parts)})"


def _verb(stage: Stage) -> str:
    match stage:
        case Filter() | Map():
            name = getattr(stage.function, "__name__", type(stage.function).__name__)
            return f".{stage.name}({name}{', batched=True' * stage.batched})"
        case Holdout():
            return f".holdout({stage.fraction}, key={stage.key!r})[{int(stage.held_out)}]"
        case Build():
            return f".build({stage.task!r}{f', keep={stage.keep}' * bool(stage.keep)})"
        case Shuffle():
            return f".shuffle({stage.size}{f', max_bytes={stage.max_bytes}' * bool(stage.max_bytes)})"
    return ""  # Cutting and packing are part of their task.
