"""What the card of a dataset declares: its configs, the files of their splits, how to read them, and class names."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

from lazydata.base.errors import LazyDataError
from lazydata.base.values.column_facts import ClassNames
from lazydata.sources.base.files import File, shown
from lazydata.sources.transport.handle import read_metadata

CARD_FILES = ("README.md", ".huggingface.yaml")
_MOST_BYTES = 16 << 20
_YAML_TRUE = ("true", "True", "yes")
# They concern speed, or ask for what lazydata does anyway.
_HARMLESS = {
    *("batch_size", "block_size", "chunksize", "engine", "fragment_scan_options", "memory_map", "use_threads"),
    *("verbose", "keep_default_na", "na_filter", "float_precision", "newlines_in_values", "on_mixed_types"),
    *("name", "version", "description", "data_dir", "data_files", "parse_agent_traces"),
}


class Config(NamedTuple):
    patterns: dict[str, list[str]] | None
    """The patterns of each split's files. Without any, the names of the files tell."""
    folder: str
    settings: dict[str, Any]


def yaml_of(files: Mapping[str, File]) -> list[str]:
    """Return the YAML of each card among the files of a folder."""
    cards = {card: files[card] for card in CARD_FILES if card in files and files[card].size < _MOST_BYTES}
    texts = {card: read_metadata(file).decode("utf-8-sig", errors="replace") for card, file in cards.items()}
    return [text if card != "README.md" else _front_matter(text) for card, text in texts.items()]


def config_of(fields: list[str], name: str | None, folder: str, *, needs_one: bool = True) -> Config | None:
    """Return the config `name`, or the default one, if the YAML `fields` of a folder's cards have configs."""
    if not (fields := [text for text in fields if "configs" in text]):
        return None
    import yaml
    from datasets.data_files import sanitize_patterns
    from datasets.utils.metadata import MetadataConfigs

    try:
        configs = MetadataConfigs.from_dataset_card_data(yaml.safe_load(fields[-1]))
        if not (configs := MetadataConfigs({str(name): entry for name, entry in configs.items()})):
            return None
        if (config := configs.get(name or configs.get_default_config_name() or "")) is None:
            if not (name or needs_one):
                return None
            raise no_such_config(shown(folder), name, list(configs))
        patterns = sanitize_patterns(config["data_files"]) if config.get("data_files") else None
        return Config(patterns, str(config.get("data_dir") or ""), reader_settings(config))
    except (yaml.YAMLError, ValueError, TypeError, AttributeError, LookupError, RecursionError) as error:
        raise LazyDataError(
            f"the card of {shown(folder)} is not valid: {str(error).strip()!r:.300}; correct its configs, or name the "
            "files with a glob"
        ) from None


def with_classes(files: list[File], fields: list[str], config: str | None, *, is_chosen: bool = False) -> list[File]:
    """Return `files` with the class names that the YAML `fields` of their cards give to `config`, or the default one.

    Files that the user has chosen may be of any config, so they get the names on which the configs agree.
    """
    if not (fields := [text for text in fields if "class_label" in text]):
        return files
    import yaml

    try:
        card = yaml.load(fields[-1], yaml.BaseLoader)  # It leaves the names yes and no as text.
        infos = card["dataset_info"] if isinstance(card["dataset_info"], list) else [card["dataset_info"]]
        by_config = {info.get("config_name", "default"): _classes_in(info.get("features", ())) for info in infos}
        defaults = (entry["config_name"] for entry in card.get("configs", ()) if entry.get("default") in _YAML_TRUE)
        if not (config or is_chosen):
            config = next(defaults, "default" if "default" in by_config else None)
    except (yaml.YAMLError, ValueError, TypeError, AttributeError, LookupError, RecursionError):
        return files
    candidates = [by_config.get(config, {})] if config else list(by_config.values())
    classes = {
        column: names
        for candidate in candidates
        for column, names in candidate.items()
        if all(other.get(column, names) == names for other in candidates)
    }
    return [dataclasses.replace(file, classes=classes) for file in files]


def _classes_in(features: list[dict[str, Any]]) -> dict[str, ClassNames]:
    classes = {}
    for feature in features:
        kind = feature.get("dtype") or feature.get("sequence") or feature.get("list") or feature.get("large_list")
        kind = kind.get("dtype", kind) if isinstance(kind, dict) else None
        if isinstance(kind, dict) and (names := kind.get("class_label", {}).get("names")):
            in_order = names if isinstance(names, list) else [names[str(index)] for index in range(len(names))]
            classes[feature["name"]] = ClassNames(tuple(map(str, in_order)))
    return classes


def _front_matter(readme: str) -> str:
    if not readme.lstrip().startswith("---"):
        return ""
    from huggingface_hub.repocard import REGEX_YAML_BLOCK

    return block[2] if (block := REGEX_YAML_BLOCK.search(readme)) else ""


def no_such_config(subject: str, name: str | None, names: object) -> LazyDataError:
    problem = f"has no config {name!r}" if name else "has several configs"
    return LazyDataError(f"{subject} {problem}; pass one of {names} as the second argument")


def reader_settings(declared: Mapping[str, Any]) -> dict[str, Any]:
    """Return, as JSON, the `declared` settings that a reader of `datasets` takes and that differ from its default."""
    from datasets.packaged_modules import csv, json, parquet, text

    kinds = csv.CsvConfig, json.JsonConfig, parquet.ParquetConfig, text.TextConfig
    fields = [field for kind in kinds for field in dataclasses.fields(kind) if field.name not in _HARMLESS]
    defaults = {
        field.name: [namesake.default for namesake in fields if namesake.name == field.name] for field in fields
    }
    return {
        name: value if isinstance(value, str | int | list | None) else repr(value)
        for name, value in declared.items()
        if name in defaults and not any(type(value) is type(usual) and value == usual for usual in defaults[name])
    }


def as_options(settings: Mapping[str, Any], subject: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a card's settings as options of `ld.source`, and those for which there is none."""
    rest = dict(settings)
    option_names = {"sep": "delimiter", "delimiter": "delimiter", "encoding": "encoding", "field": "field"}
    option_names |= {"names": "header", "column_names": "header", "usecols": "columns", "columns": "columns"}
    options = {option: rest.pop(setting) for setting, option in option_names.items() if rest.get(setting) is not None}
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
