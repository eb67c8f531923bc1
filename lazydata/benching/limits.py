"""The stage that limits a loader's rate, and the setting to try."""

from typing import Any

from lazydata.order.stage import Stage
from lazydata.order.stages.user_code import UserCode

_STORE = "tokenize once with `lazydata export --to tokens`"
_ADVICE = {
    "network": "Set cache= on the source so that bytes are fetched once, or copy the files to a local disk.",
    "disk": "Move the files to a faster disk.",
    "read": "Name the columns= that you need, or convert the files to Parquet with `lazydata export --to rows`.",
    "build": f"Raise threads= if cores are free. For pretraining, {_STORE}.",
    "shuffle": "Try a smaller shuffle window, or raise threads= if cores are free.",
    "collate": "Pad less with max_tokens=, or raise threads= if cores are free.",
    "other": "The time goes to finding the files and handing over batches. Try larger batches, or a longer run.",
}
_ONCE = "Raise threads= if cores are free, or run this step once with `lazydata export --to rows`."


def limiting_stage(plan: Stage, stats: dict[str, Any], seconds: float) -> dict[str, Any]:
    """Return the `stage` on which the threads spent most time, its `share`, all `shares`, and `advice`.

    Time counts whether a thread worked or was blocked. Blocked reading is a stage of its own, "network" or "disk".
    """
    working, blocked = stats["stage_seconds"], stats["stage_blocked_seconds"]
    spent = {stage: cpu + blocked.get(stage, 0.0) for stage, cpu in working.items()}
    spent["read"] = working.get("read", 0.0)
    spent["network" if stats["fetch"].get("requests") else "disk"] = blocked.get("read", 0.0)
    spent["other"] = max(seconds - sum(spent.values()), 0.0)
    shares = {stage: own / sum(spent.values()) for stage, own in spent.items()}
    stage = max(shares, key=shares.__getitem__)
    return {"stage": stage, "share": shares[stage], "shares": shares, "advice": _advice(stage, plan, stats)}


def _advice(stage: str, plan: Stage, stats: dict[str, Any]) -> str:
    if functions := [step for _, step in plan.walk() if isinstance(step, UserCode) and step.name == stage]:
        names = " or ".join(dict.fromkeys(getattr(step.function, "__name__", "a callable") for step in functions))
        if stats["stage_blocked_seconds"].get(stage, 0.0) > 2 * stats["stage_seconds"][stage]:
            return f"Your function ({names}) mostly waits. Raise threads= and lanes=, or save its results beforehand."
        faster = "" if all(step.batched == "arrow" for step in functions) else "Give it batched='arrow', or "
        once = f"{'run' if faster else 'Run'} it once with lazydata.export.export_rows"
        return f"Your function ({names}) takes the time. {faster}{once}."
    if stage == "build" and "tokenizer (" in (path := str(stats.get("tokenizer"))):
        return f"The tokenizer is off the fast path: {path}. Use one that is on it, or {_STORE}."
    return _ADVICE.get(stage, _ONCE)
