"""What the card of a dataset declares: its configs, the files of their splits, and how to read them."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

from lazydata.errors import LazyDataError
from lazydata.sources.base.files import File, shown
from lazydata.sources.transport.handle import read_metadata

CARD_FILES = ("README.md", ".huggingface.yaml")
_MOST_BYTES = 16 << 20
# They concern speed, or ask for what lazydata does anyway.
_HARMLESS = {
    *("batch_size", "block_size", "chunksize", "engine", "fragment_scan_options", "memory_map", "use_threads"),
    *("verbose", "keep_default_na", "na_filter", "float_precision", "newlines_in_values", "on_mixed_types"),
    *("name", "version", "description", "data_dir", "data_files", "parse_agent_traces"),
}


class Config(NamedTuple):
    patterns: dict[str, list[str]] | None
    """By split. Without any, the names of the files tell."""
    folder: str
    settings: dict[str, Any]


def config_of(found: Mapping[str, File], name: str | None, folder: str, *, needs_one: bool = True) -> Config | None:
    """The config `name`, or the default one, of a folder whose card has configs."""
    cards = {card: found[card] for card in CARD_FILES if card in found and found[card].size < _MOST_BYTES}
    texts = {card: read_metadata(file).decode("utf-8-sig", errors="replace") for card, file in cards.items()}
    fields = [text if card != "README.md" else _front_matter(text) for card, text in texts.items()]
    if not (fields := [text for text in fields if "configs" in text]):
        return None
    import yaml
    from datasets.data_files import sanitize_patterns
    from datasets.utils.metadata import MetadataConfigs

    try:
        configs = MetadataConfigs.from_dataset_card_data(yaml.safe_load(fields[-1]))
        if not (configs := MetadataConfigs({str(name): own for name, own in configs.items()})):
            return None
        if (own := configs.get(name or configs.get_default_config_name() or "")) is None:
            if not (name or needs_one):
                return None
            raise no_such_config(shown(folder), name, list(configs))
        patterns = sanitize_patterns(own["data_files"]) if own.get("data_files") else None
        return Config(patterns, str(own.get("data_dir") or ""), reader_settings(own))
    except (yaml.YAMLError, ValueError, TypeError, AttributeError, LookupError, RecursionError) as error:
        raise LazyDataError(
            f"the card of {shown(folder)} is not valid: {str(error).strip()!r:.300}; correct its configs, or name the "
            "files with a glob"
        ) from None


def _front_matter(readme: str) -> str:
    if not readme.lstrip().startswith("---"):
        return ""
    from huggingface_hub.repocard import REGEX_YAML_BLOCK

    return found[2] if (found := REGEX_YAML_BLOCK.search(readme)) else ""


def no_such_config(subject: str, name: str | None, names: object) -> LazyDataError:
    problem = f"has no config {name!r}" if name else "has several configs"
    return LazyDataError(f"{subject} {problem}; pass one of {names} as the second argument")


def reader_settings(declared: Mapping[str, Any]) -> dict[str, Any]:
    """Those that one of the readers of `datasets` takes and that differ from its default, as JSON."""
    from datasets.packaged_modules import csv, json, parquet, text

    kinds = csv.CsvConfig, json.JsonConfig, parquet.ParquetConfig, text.TextConfig
    fields = [field for kind in kinds for field in dataclasses.fields(kind) if field.name not in _HARMLESS]
    defaults = {field.name: [own.default for own in fields if own.name == field.name] for field in fields}
    return {
        name: value if isinstance(value, str | int | list | None) else repr(value)
        for name, value in declared.items()
        if name in defaults and not any(type(value) is type(usual) and value == usual for usual in defaults[name])
    }


def as_options(settings: Mapping[str, Any], subject: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """A card's settings as options of `ld.source`, and those for which there is none."""
    options, rest = {}, dict(settings)
    same = {"sep": "delimiter", "delimiter": "delimiter", "encoding": "encoding", "field": "field"}
    same |= {"names": "header", "column_names": "header", "usecols": "columns", "columns": "columns"}
    options = {ours: rest.pop(theirs) for theirs, ours in same.items() if rest.get(theirs) is not None}
    if rest.get("sample_by") in ("paragraph", "document"):
        options["unit"] = rest.pop("sample_by").replace("document", "file")
    if rest.get("quoting") in (1, 3):
        options["quoted"] = rest.pop("quoting") != 3
    if type(rest.get("skiprows")) is int:
        options["skip_lines"] = rest.pop("skiprows")
    if type(rest.get("header")) is int:  # Given names take the place of that line.
        options["skip_lines"] = options.get("skip_lines", 0) + rest.pop("header") + ("header" in options)
    elif "header" in options and rest.get("header") is None:
        rest.pop("header", None)
    if rest.pop("features", None):
        logging.getLogger("lazydata").warning("%s: columns have their stored types, not the card's features", subject)
    return options, rest
