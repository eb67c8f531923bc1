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
    """None if it was not needed."""
    serialized: str | None = None


def backend_of(wrapper: Any) -> Backend | None:
    """None for a tokenizer that is written in Python."""
    own = getattr(wrapper, "backend_tokenizer", None)
    return Backend(own, wrapper.split_special_tokens) if is_backend(own) else None


def settings_of(wrapper: Any) -> Settings:
    return {name: getattr(wrapper, name) for name in _SETTINGS}


def load(name: str) -> Pretrained:
    """`name` is a folder or a Hub model."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        name, revision = str(folder.absolute()), None
        files = {entry.name: entry.stat() for entry in os.scandir(folder) if entry.is_file()}
        origin: object = sorted((file, own.st_size, own.st_mtime_ns, own.st_ctime_ns) for file, own in files.items())
    else:
        origin = revision = _commit(name)
    make_wrapper = partial(_wrapper, name, revision)
    path = disk_cache.path_for(version("transformers"), name, origin) if origin else None
    if entry := disk_cache.read(path):
        text = entry["text"].tobytes().decode()
        backend = Backend.from_json(text, entry["splits_special"], entry["kind"])
        return Pretrained(backend, entry["settings"], make_wrapper, serialized=text)
    wrapper = make_wrapper()
    found = Pretrained(backend_of(wrapper), settings_of(wrapper), make_wrapper, wrapper)
    if found.backend and (serialized := found.backend.to_json()):
        entry = {"splits_special": found.backend.splits_special, "kind": found.backend.kind, "settings": found.settings}
        disk_cache.write(path, entry | {"text": np.frombuffer(serialized.encode(), np.uint8)})
        return found._replace(serialized=serialized)
    return found


def _commit(name: str) -> str | None:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, "tokenizer_config.json")).parent.name
    except Exception:  # transformers may do without that file, or else it says what is wrong.
        return None


def _wrapper(name: str, revision: str | None) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
