"""A tokenizer that transformers loads by name. After the first time it comes from the disk cache, which is quicker."""

import os
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lazydata.text import disk_cache
from lazydata.text.backend import Backend, is_backend

Settings = dict[str, Any]
_SETTINGS = "special_tokens_map", "all_special_ids", "model_input_names", "truncation_side"


class Pretrained(NamedTuple):
    backend: Backend | None
    settings: Settings
    make_wrapper: Callable[[], Any]
    wrapper: Any = None
    """The transformers tokenizer, or None if the disk cache made it unnecessary to load one."""
    serialized: str | None = None


def backend_of(wrapper: Any) -> Backend | None:
    """Return the backend of a transformers tokenizer, or None if that tokenizer is written in Python."""
    inner = getattr(wrapper, "backend_tokenizer", None)
    return Backend(inner, wrapper.split_special_tokens) if is_backend(inner) else None


def settings_of(wrapper: Any) -> Settings:
    return {name: getattr(wrapper, name) for name in _SETTINGS}


def load(name: str) -> Pretrained:
    """Load the tokenizer of the folder or Hub model `name`, from the disk cache if it is there."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        name, revision = str(folder.absolute()), None
        files = {entry.name: entry.stat() for entry in os.scandir(folder) if entry.is_file()}
        origin: object = sorted(
            (file, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for file, stat in files.items()
        )
    else:
        origin = revision = _hub_commit(name)
    make_wrapper = partial(_load_wrapper, name, revision)
    path = disk_cache.path_for(version("transformers"), name, origin) if origin else None
    if entry := disk_cache.read(path):
        text = entry["text"].tobytes().decode()
        backend = Backend.from_json(text, entry["splits_special"], entry["kind"])
        return Pretrained(backend, entry["settings"], make_wrapper, serialized=text)
    wrapper = make_wrapper()
    loaded = Pretrained(backend_of(wrapper), settings_of(wrapper), make_wrapper, wrapper)
    if loaded.backend and (serialized := loaded.backend.to_json()):
        entry = {
            "splits_special": loaded.backend.splits_special,
            "kind": loaded.backend.kind,
            "settings": loaded.settings,
        }
        disk_cache.write(path, entry | {"text": np.frombuffer(serialized.encode(), np.uint8)})
        return loaded._replace(serialized=serialized)
    return loaded


def _hub_commit(name: str) -> str | None:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, "tokenizer_config.json")).parent.name
    except Exception:  # transformers may do without that file, or else it says what is wrong.
        return None


def _load_wrapper(name: str, revision: str | None) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
