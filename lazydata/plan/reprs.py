"""A plan as the chain of calls that makes it. Nothing is opened, and no credential shows."""

from html import escape
from typing import Any

from lazydata.order.stage import Stage
from lazydata.order.stages.cut import Cut
from lazydata.order.stages.filter import Filter
from lazydata.order.stages.holdout import Holdout
from lazydata.order.stages.lengths import Lengths
from lazydata.order.stages.map import Map
from lazydata.order.stages.mix import Mix
from lazydata.order.stages.read import Read
from lazydata.order.stages.rename import Rename
from lazydata.order.stages.shuffle import Shuffle
from lazydata.order.stages.take import Take
from lazydata.order.stages.where import HIDDEN, Where
from lazydata.plan.build import Build
from lazydata.plan.cleaning.clean import Clean
from lazydata.plan.cleaning.exclude import Exclude
from lazydata.plan.cleaning.normalize import Normalize
from lazydata.tasks.joining import Pack

_BRANCHES_SHOWN, _CELL_CHARACTERS = 6, 300


def expression(stage: Stage) -> str:
    """Return the chain of calls that makes a plan."""
    if isinstance(stage, Read):
        return f"source({stage.source.name!r})"
    if isinstance(stage, Where):
        return f"{expression(stage.input)[:-1]}, where={repr(stage.conditions).replace(HIDDEN, ''):.300})"
    if isinstance(stage, Mix):
        return _mix_expression(stage)
    return expression(stage.inputs()[""]) + _verb_call(stage)


def _mix_expression(mix: Mix) -> str:
    weights = mix.schedule[0]
    if len(weights) == 1:
        return expression(*mix.branches.values())
    named = list(zip(mix.branches.items(), weights, strict=True))
    parts = [f"{name!r}: {weight:.3g} * {expression(branch)}" for (name, branch), weight in named[:_BRANCHES_SHOWN]]
    if len(named) > _BRANCHES_SHOWN:
        parts.append(f"and {len(named) - _BRANCHES_SHOWN} more")
    if mix.by_tokens:
        parts.append("by='tokens'")
    if mix.ends_with_first:
        parts.append("until='first'")
    if len(mix.schedule) > 1:
        parts.append(f"weights change at {list(mix.schedule)[1:]}")
    return f"mix({', '.join(parts)})"


def _verb_call(stage: Stage) -> str:
    """Return the call of the verb that adds a stage, such as `.take(5)`."""
    match stage:
        case Filter() | Map():
            name = getattr(stage.function, "__name__", type(stage.function).__name__)
            batched = f", batched={stage.batched!r}" if stage.batched else ""
            return f".{stage.name}({name}{batched}{', with_key=True' * stage.with_key})"
        case Holdout():
            seed = f", seed={stage.seed}" if stage.seed is not None else ""
            return f".holdout({stage.fraction}, key={stage.key!r}{seed})[{int(stage.held_out)}]"
        case Rename() if None in stage.names.values():
            return f".remove_columns({list(stage.names)})"
        case Rename():
            return f".rename_columns({stage.names})"
        case Normalize():
            return f".normalize({stage.form!r})"
        case Clean():
            own = "".join(f", {name}={value!r:.60}" for name, value in stage.rules.changed_settings().items())
            return f".clean({stage.rules.preset!r}, language={stage.rules.language!r}{own})"
        case Exclude():
            return f".exclude({expression(stage.test_set.rows)})"
        case Take():
            return f".take({stage.count})"
        case Lengths():
            return f".filter_length(min_tokens={stage.min_tokens}, max_tokens={stage.max_tokens})"
        case Build():
            keep = f", keep={stage.keep}" if stage.keep else ""
            return f".build({stage.task!r}{keep})"
        case Shuffle():
            max_bytes = f", max_bytes={stage.max_bytes}" if stage.max_bytes else ""
            return f".shuffle({stage.size}{max_bytes})"
        case Cut() | Pack():  # They are part of their task.
            return ""
    return f".{stage.name}({', '.join(f'{name}={value!r}' for name, value in stage.describe().items())})"


def html_view(title: str, items: list[dict[str, Any]]) -> str:
    """Return the items as an HTML table for a notebook, under a title."""

    def cell(tag: str, value: Any) -> str:
        text = str(value)
        # A notebook would take what stands between dollar signs for a formula.
        shown = escape(text[:_CELL_CHARACTERS] + "…" * (len(text) > _CELL_CHARACTERS)).replace("$", "<span>$</span>")
        return f'<{tag} dir="auto" style="text-align:start;vertical-align:top;white-space:pre-wrap">{shown}</{tag}>'

    names = list({name: None for item in items for name in item})
    rows = [[cell("th", name) for name in names], *([cell("td", item.get(name)) for name in names] for item in items)]
    body = "".join(f"<tr>{''.join(row)}</tr>" for row in rows)
    return f'{cell("code", title)}<table class="tex2jax_ignore mathjax_ignore">{body}</table>'
