"""Streams described in YAML. A recipe is data: it names sources and built-in tasks, and cannot run code."""

import difflib
import glob
import inspect
import json
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
import yaml

from lazydata.base.errors import LazyDataError, switch
from lazydata.base.plain_yaml import Unquoted, read_yaml
from lazydata.plan.forms import require_traceable_tokens
from lazydata.sources.base.files import shown
from lazydata.sources.base.storage_options import NO_CREDENTIALS, checked_options, names_credential
from lazydata.sources.catalog.choice import FileChoice
from lazydata.sources.catalog.hub import HubSplit
from lazydata.sources.catalog.hub_repo import HubRepo
from lazydata.sources.formats.registry import FORMATS
from lazydata.sources.source import is_hub_repo
from lazydata.stream import Stream, mix, source, weights_by_size
from lazydata.tasks.causal import Causal
from lazydata.tasks.chat.chat import Chat
from lazydata.tasks.chat.preference import Preference
from lazydata.tasks.classify import Classify
from lazydata.tasks.mlm import MLM
from lazydata.tasks.qa import QA
from lazydata.tasks.seq2seq import Seq2Seq
from lazydata.tasks.sop import SOP
from lazydata.tasks.spans import Spans
from lazydata.tasks.tag import Tag
from lazydata.tasks.task import Task

TASKS: dict[str, type[Task]] = {
    kind._name: kind for kind in (SOP, QA, MLM, Seq2Seq, Causal, Chat, Preference, Classify, Tag, Spans)
}
_S3_URL = re.compile(r"(?:^|::)(s3a?)://")
# What PyYAML quotes, other than punctuation and its own names for tokens, is text from the file.
_QUOTED_TEXT = re.compile(r"""'(?:[^\w\s']|<[a-z ]+>)'|('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")""")


class _Strict(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", coerce_numbers_to_str=True, hide_input_in_errors=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _name_typos(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and cls.model_config["extra"] == "forbid":
            for key in fields:
                if key not in cls.model_fields:
                    raise ValueError(_unknown_key_message(key, cls.model_fields))
        return fields


class _Open(_Strict):
    """An entry whose further keys are options for a task or a format."""

    model_config = pydantic.ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, str | list[str] | None]


def _parse_unquoted(value: Any) -> Any:
    """Turn each text in `value` that JSON would take for a number or truth value into one, unless it was quoted."""
    if isinstance(value, Unquoted):
        is_value = re.fullmatch(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?(e[-+]?[0-9]+)?|true|false", value, re.IGNORECASE)
        return json.loads(value.lower()) if is_value else str(value)
    if isinstance(value, dict):
        return {str(name): _parse_unquoted(item) for name, item in value.items()}
    return list(map(_parse_unquoted, value)) if isinstance(value, list) else value


class _Task(_Open):
    name: str
    tokenizer: str
    keep: list[str] = []
    min_tokens: int = 0
    max_tokens: int | None = None
    variables: Annotated[dict[str, Any] | None, pydantic.BeforeValidator(_parse_unquoted)] = None


class _Holdout(_Strict):
    fraction: float
    key: str
    seed: int | None = None


def _storage_options(options: Any) -> dict[str, Any] | None:
    try:
        return None if options is None else checked_options(options)
    except LazyDataError as error:
        raise ValueError(str(error)) from None  # pydantic adds the place to this kind.


class _Clean(_Strict):
    model_config = pydantic.ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, Annotated[Any, pydantic.BeforeValidator(_parse_unquoted)]]

    preset: str
    language: str = "en"
    text: str = "text"
    stop_words: list[str] | None = None


class _Normalize(_Strict):
    form: str
    text: str = "text"


def _short_for(key: str) -> pydantic.BeforeValidator:
    """Let a text stand for an entry that has only `key`."""
    return pydantic.BeforeValidator(lambda value: {key: value} if isinstance(value, str) else value)


class _Files(_Open):
    path: str | list[str]
    config: str | None = None
    split: str | None = None
    columns: list[str] | dict[str, str] | None = None
    format: str | None = None
    revision: str | None = None
    data_files: str | list[str] | dict[str, str | list[str]] | None = None
    data_dir: str | None = None
    where: Annotated[list[Any] | None, pydantic.BeforeValidator(_parse_unquoted)] = None
    skip_lines: int | None = None
    on_error: str | None = None
    max_errors: int | None = None
    patience: float | None = None
    cache: str | None = None
    cache_bytes: int | None = None
    storage_options: Annotated[dict[str, Any] | None, pydantic.BeforeValidator(_storage_options)] = None

    @property
    def paths(self) -> list[str]:
        return [self.path] if isinstance(self.path, str) else self.path

    @pydantic.model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, fields: Any) -> Any:
        known = [*cls.model_fields, *(name for form in FORMATS.values() for name in form.options)]
        for key in fields if isinstance(fields, dict) else ():
            if key not in known:
                raise ValueError(_unknown_key_message(key, list(dict.fromkeys(known))))
        return fields

    @pydantic.model_validator(mode="after")
    def _refuse_keys_in_s3_urls(self) -> "_Files":
        if any(_S3_URL.search(path) and path.isprintable() and shown(path) != path for path in self.paths):
            raise ValueError(f"its path has credentials, and {NO_CREDENTIALS}")
        return self


def _amount(key: Any) -> Any:
    """Return a schedule's key such as `1e9` as a float, which pydantic takes for an int if it is whole."""
    return float(key) if isinstance(key, str) and re.fullmatch(r"\d+(\.\d*)?[eE][-+]?\d+", key) else key


class _Exclude(_Files):
    words: int | None = None
    text: str | None = None


class _TextSteps(_Strict):
    normalize: Annotated[_Normalize, _short_for("form")] | None = None
    clean: Annotated[_Clean, _short_for("preset")] | None = None
    exclude: Annotated[
        list[Annotated[_Exclude, _short_for("path")]],
        pydantic.BeforeValidator(lambda value: value if isinstance(value, list) else [value]),
    ] = []


class _Source(_TextSteps, _Files):
    model_config = _Files.model_config

    holdout: _Holdout | None = None
    weight: float | None = None
    dataset: str | None = None
    task: _Task | None = None


class _Mix(_Strict):
    by: str = "items"
    weights: Literal["size"] | None = None
    temperature: float = 1.0
    cap: int | None = None
    schedule: dict[Annotated[int, pydantic.BeforeValidator(_amount)], dict[str, float]] | None = None
    until: str = "all"


class _Recipe(_TextSteps):
    version: int = pydantic.Field(1, ge=1, le=1)
    sources: dict[str, _Source] = pydantic.Field(min_length=1)
    holdout: _Holdout | None = None
    mix: _Mix = _Mix()
    task: _Task | None = None
    shuffle: pydantic.PositiveInt | None = None
    shuffle_bytes: pydantic.PositiveInt | None = None
    max_tokens: pydantic.PositiveInt | None = None
    pad_to_multiple_of: pydantic.PositiveInt | None = None
    source_ids: bool = False

    @property
    def files(self) -> list[_Files]:
        """All that the recipe reads: its sources and its test sets."""
        sources = self.sources.values()
        return [*sources, *self.exclude, *(test_set for entry in sources for test_set in entry.exclude)]


def load(path: str | os.PathLike[str], *, held_out: bool = False) -> Stream:
    """Return the stream that the YAML recipe at `path` describes. Relative paths in it start at the recipe's folder.

    With `held_out`, it has the rows that the recipe's `holdout` keeps out of training. An epoch gives all of them.
    """
    if not isinstance(path, str | os.PathLike):
        raise LazyDataError(f"ld.load needs the path of a YAML file, not {path!r:.80}")
    with _name_in_errors(f"the recipe {shown(str(path))}"):
        return _stream(_read(path), Path(path).absolute().parent, held_out=switch("held_out", held_out))


def portable(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return the recipe at `path` as plain data for other machines, each source pinned to its present commit."""
    with _name_in_errors(f"the recipe {shown(str(path))}"):
        recipe = _read(path)
        for entry in recipe.files:
            entry.cache = None  # The server's own folder.
        _require_hub(recipe, Path(path).parent)
        for entry in recipe.files:
            repo = HubRepo(str(entry.path), entry.revision, None)
            choice = FileChoice.checked(entry.data_files, entry.data_dir, split := entry.split or "train")
            entry.revision = HubSplit(repo, entry.config, split, choice).commit()
        return recipe.model_dump(mode="json", exclude_unset=True)


def from_portable(fields: dict[str, Any]) -> Stream:
    """Return the stream of a recipe that came from another machine, and so may name nothing but what is on the Hub."""
    with _name_in_errors("the server's recipe"):
        recipe = _Recipe.model_validate(fields)
        _require_hub(recipe, Path())
        return _stream(recipe, Path())


def _read(path: str | os.PathLike[str]) -> _Recipe:
    try:
        with open(path, "rb") as file:
            fields = read_yaml(file)
    except OSError as error:
        raise LazyDataError(f"it cannot be read ({error.strerror}); check the path") from None
    except (ValueError, LookupError, AttributeError):  # These come from PyYAML, and quote the value.
        raise yaml.YAMLError("a value does not fit its tag, such as !!int; leave the tag out") from None
    return _Recipe.model_validate(fields)


def _yaml_fault(error: yaml.YAMLError) -> str:
    """Return what is wrong and where, without text from the file: a password may look like a tag or an alias."""

    def without_text(clause: str | None) -> str | None:
        if clause and (repeated := re.fullmatch("'(.*)' is given twice", clause)):
            return f"{_key_name(repeated[1])!r} is given twice"
        return clause and _QUOTED_TEXT.sub(lambda quoted: "'...'" if quoted[1] else quoted[0], clause)

    if isinstance(error, yaml.MarkedYAMLError):
        error = yaml.MarkedYAMLError(
            without_text(error.context), error.context_mark, without_text(error.problem), error.problem_mark
        )
    return str(error)


@contextmanager
def _name_in_errors(recipe: str) -> Iterator[None]:
    """Turn any fault inside the block into a `LazyDataError` that begins with the words `recipe`."""
    try:
        yield
    except yaml.YAMLError as error:
        raise LazyDataError(f"{recipe} is not valid YAML: {_yaml_fault(error)}") from None
    except pydantic.ValidationError as error:
        faults = (
            f"{'.'.join(map(_key_name, fault['loc'])) or 'top level'}: {fault['msg']}" for fault in error.errors()
        )
        raise LazyDataError(f"{recipe}: {'; '.join(faults).replace('Value error, ', '')}") from None
    except LazyDataError as error:
        raise LazyDataError(f"{recipe}: {error}") from error


def _require_hub(recipe: _Recipe, folder: Path) -> None:
    """Refuse a recipe that names a cache folder, storage options, or any source or tokenizer that is not on the Hub."""
    if any(entry.cache is not None for entry in recipe.files):
        raise LazyDataError("it names a cache folder, and a recipe from another machine may not write on this one")
    if any(entry.storage_options is not None for entry in recipe.files):
        raise LazyDataError(
            "it has storage_options, and a recipe from another machine may not choose this one's servers or "
            "credentials. Peers that read for themselves use only the Hub; serve other data with --mode instances"
        )
    tasks = filter(None, [recipe.task, *(entry.task for entry in recipe.sources.values())])
    for name in [*(entry.path for entry in recipe.files), *(task.tokenizer for task in tasks)]:
        if not (isinstance(name, str) and is_hub_repo(name)) or os.path.lexists(folder / name):
            told = shown(name) if isinstance(name, str) else list(map(shown, name))
            raise LazyDataError(
                f"{told!r} is not the 'owner/name' of a Hub repo, or is also a local path. Peers that read for "
                "themselves use only the Hub; serve other data with --mode instances"
            )


def _stream(recipe: _Recipe, folder: Path, *, held_out: bool = False) -> Stream:
    tasks: dict[str, Task] = {}

    def with_task(rows: Stream, entry: _Task | None) -> Stream:
        if entry is None:
            return rows
        if (key := repr(entry)) not in tasks:  # Sources with equal tasks share one tokenizer and word table.
            tasks[key] = _task(entry, folder)
        stream = rows.build(tasks[key], keep=entry.keep)
        lengths = entry.model_dump(include={"min_tokens", "max_tokens"})
        return stream.filter_length(**lengths) if entry.min_tokens or entry.max_tokens is not None else stream

    test_sets = [(entry, _source(entry, folder)) for entry in recipe.exclude]
    raw = {name: _source(entry, folder) for name, entry in recipe.sources.items()}
    streams = {name: _cleaned(raw[name], entry, recipe, test_sets, folder) for name, entry in recipe.sources.items()}
    weights, holdouts = _weights(recipe, streams), {}
    for name, entry in recipe.sources.items():
        if holdout := entry.holdout or recipe.holdout:
            # The split goes by the stored text, so that no cleaning can move a row to the other side.
            side = raw[name].holdout(holdout.fraction, key=holdout.key, seed=holdout.seed)[held_out]
            holdouts[name] = _cleaned(side, entry, recipe, test_sets, folder)
    if held_out and not holdouts:
        raise LazyDataError("it holds nothing out; add a line such as 'holdout: {fraction: 0.01, key: text}'")
    streams = holdouts if held_out else streams | holdouts
    builds_before_mixing = recipe.mix.by == "tokens" or any(entry.task for entry in recipe.sources.values())
    if builds_before_mixing:
        streams = {name: with_task(rows, recipe.sources[name].task or recipe.task) for name, rows in streams.items()}
    options = {"weights": weights, "schedule": recipe.mix.schedule, "until": recipe.mix.until}
    stream = mix(streams, by=recipe.mix.by, **{} if held_out else options)  # type: ignore[arg-type]
    stream = stream if builds_before_mixing else with_task(stream, recipe.task)
    if recipe.shuffle is None and recipe.shuffle_bytes:
        raise LazyDataError("shuffle_bytes limits the windows of a shuffle; add one, as in 'shuffle: 10000'")
    batching = recipe.model_dump(include={"max_tokens", "pad_to_multiple_of"}, exclude_none=True)
    if batching and not stream._plan.is_built:
        raise LazyDataError(f"{next(iter(batching))} counts tokens, which rows lack; give the recipe a task")
    if recipe.source_ids:
        require_traceable_tokens(stream._plan)
        batching["source_ids"] = 1
    stream = Stream(stream._plan, batching)
    return stream if recipe.shuffle is None else stream.shuffle(recipe.shuffle, max_bytes=recipe.shuffle_bytes)


def _weights(recipe: _Recipe, streams: dict[str, Stream]) -> dict[str, float] | None:
    """Return the weight of each source, or None if the recipe gives none."""
    stated = {name: entry.weight for name, entry in recipe.sources.items() if entry.weight is not None}
    datasets = {name: entry.dataset for name, entry in recipe.sources.items() if entry.dataset is not None}
    if recipe.mix.weights == "size":
        sizes: dict[str, Stream | float] = {**streams, **stated}
        return weights_by_size(sizes, temperature=recipe.mix.temperature, cap=recipe.mix.cap, datasets=datasets)
    if datasets or recipe.mix.model_fields_set & {"temperature", "cap"}:
        raise LazyDataError("temperature, cap and dataset apply to weights by size; add 'weights: size' under mix")
    return stated or None


def _cleaned(
    rows: Stream, entry: _Source, recipe: _Recipe, test_sets: list[tuple[_Exclude, Stream]], folder: Path
) -> Stream:
    """Return a source's rows after its own steps on text, or else the recipe's. Test sets of both kinds apply."""
    if normalize := (entry if "normalize" in entry.model_fields_set else recipe).normalize:
        rows = rows.normalize(**normalize.model_dump())
    if clean := (entry if "clean" in entry.model_fields_set else recipe).clean:
        rows = rows.clean(**clean.model_dump(exclude_unset=True))
    for own, test_set in [*test_sets, *((own, _source(own, folder)) for own in entry.exclude)]:
        rows = rows.exclude(test_set, **own.model_dump(include={"words", "text"}, exclude_none=True))
    return rows


def _source(entry: _Files, folder: Path) -> Stream:
    what = (
        _resolve_path(entry.path, folder)
        if isinstance(entry.path, str)
        else [_resolve_path(path, folder) for path in entry.path]
    )
    options = entry.model_dump(
        exclude={"path", *type(entry).model_fields.keys() - _Files.model_fields.keys()}, exclude_none=True
    )
    if entry.cache is not None:
        options["cache"] = folder / os.path.expanduser(entry.cache)
    if entry.storage_options:
        _require_s3(entry.paths, entry.storage_options)
    known = {name: form.open for form in FORMATS.values() for name in form.options}
    for name, value in (entry.model_extra or {}).items():
        options[name] = _typed_option(known[name], name, value)
    return source(what, **options)


def _require_s3(paths: list[str], storage_options: dict[str, Any]) -> None:
    """Refuse storage options that would not reach S3's client for each of `paths`."""
    for path in paths:
        if (url := _S3_URL.search(path)) is None:
            raise LazyDataError(f"storage_options apply to s3:// paths, and {shown(path)} is none; leave them out")
        if url.start() and (url[1] != "s3" or storage_options.keys() != {"s3"}):
            raise LazyDataError(
                f"{shown(path)} is a chain of URLs, whose options go under s3; end it in an s3:// URL and write, "
                "for example, 'storage_options: {s3: {anon: true}}'"
            )
        if not url.start() and "s3" in storage_options:
            raise LazyDataError(f"{shown(path)} is no chain of URLs; move its options from s3 up to storage_options")


def _task(entry: _Task, folder: Path) -> Task:
    if (kind := TASKS.get(entry.name.lower())) is None:
        raise LazyDataError(f"task.name: {_unknown_name_message('task', entry.name, TASKS)}")
    options, known = {}, inspect.signature(kind).parameters
    written = (entry.model_extra or {}) | entry.model_dump(include={"variables"}, exclude_none=True)
    for name, value in written.items():
        if name not in known:
            raise LazyDataError(f"task: {_unknown_name_message('key', name, known)}")
        options[name] = _typed_option(kind, name, value)
    if kind is Classify and "labels" not in options:
        raise LazyDataError("task: classify needs its classes, as in 'labels: [negative, positive]'")
    if kind is Tag and "labels" not in options:
        raise LazyDataError("task: tag needs its classes, as in 'labels: [O, B-LOC, I-LOC]'")
    local = folder / os.path.expanduser(entry.tokenizer)
    return kind(str(local) if local.exists() else entry.tokenizer, **options)  # type: ignore[call-arg]


def _typed_option(function: Callable[..., Any], name: str, value: Any) -> Any:
    """Return the text of an option, as the type that `function` declares for it."""
    parameter = inspect.signature(function).parameters.get(name)
    try:
        return value if parameter is None else pydantic.TypeAdapter(parameter.annotation).validate_python(value)
    except pydantic.ValidationError as error:
        raise LazyDataError(f"{name}: {value!r} is not usable: {error.errors()[0]['msg']}") from None


def _resolve_path(what: str, folder: Path) -> str:
    """Return the path `what`, taken from `folder` if it is relative. URLs and Hub names stay as they are."""
    local = folder / os.path.expanduser(what)
    if "://" in what or (is_hub_repo(what) and not local.exists()):
        return what
    return str(local) if local.exists() else os.path.join(glob.escape(str(folder)), os.path.expanduser(what))


def _key_name(key: object) -> str:
    """Return a key without the value that a slip has joined to it, as in `{secret:value}`."""
    return re.sub(r"(?s)([:=]|(?<=key) |(?<=secret) |(?<=token) |(?<=password) ).+", r"\1...", str(key))


def _unknown_key_message(key: object, known: Collection[str]) -> str:
    if names_credential(key) and not difflib.get_close_matches(str(key).lower(), known, cutoff=0.8):
        return f"{NO_CREDENTIALS}. For the Hub, log in or set HF_TOKEN"
    if key == "storage_options" or ("storage_options" in known and key in ("anon", "endpoint_url", "profile")):
        return f"{key!r} is out of place; give a source, for example, 'storage_options: {{anon: true}}'"
    return _unknown_name_message("key", key, known)


def _unknown_name_message(kind: str, name: object, known: Iterable[str]) -> str:
    name = _key_name(name)
    nearest = difflib.get_close_matches(name.lower(), known, n=1)
    return f"unknown {kind} {name!r}; " + (f"did you mean {nearest[0]!r}?" if nearest else f"use one of {list(known)}")
