"""Resolves a split of a Hub dataset to files at one commit."""

import contextlib
import os
import posixpath
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from lazydata.errors import LazyDataError
from lazydata.sources.files import File
from lazydata.sources.listing import Locations
from lazydata.sources.session import Session

_LOG_IN = "run `hf auth login` or pass token="
_lock = threading.RLock()
_builders: dict[tuple[Any, ...], Any] = {}
_files: dict["HubSplit", list[File]] = {}


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


@dataclass(frozen=True)
class HubSplit:
    """A process resolves each repo, config and revision once, so all its sources see the same commit."""

    repo: str
    config: str | None
    split: str
    revision: str | None
    token: str | bool | None = field(repr=False)

    has_revisions = True

    @property
    def name(self) -> str:
        return f"{self.repo}:{self.config}" if self.config else self.repo

    def resolve(self) -> list[File]:
        from lazydata.sources.http import retry

        with _lock, contextlib.closing(Session()) as session:
            if self not in _files:
                _files[self] = retry(self._attempt, f"the Hub dataset {self.repo}", session, first_contact=True)
            return _files[self]

    def commit(self) -> str:
        self.resolve()
        return str(self._builder().hash)

    def _attempt(self) -> list[File]:
        try:
            return self._list(self._builder())
        except LazyDataError:
            raise
        except Exception as error:  # `datasets` raises a dozen built-in types.
            raise self._explain(error) from None

    def _builder(self) -> Any:
        import datasets

        key = self.repo, self.config, self.revision, self.token
        if key not in _builders:
            with _without_side_effects():
                builder = datasets.load_dataset_builder(
                    self.repo, self.config, revision=self.revision, token=self.token
                )
            if not builder.config.data_files:
                # With no Hub in reach, `datasets` falls back on a copy that it converted earlier.
                raise ConnectionError
            _builders[key] = builder
        return _builders[key]

    def _list(self, builder: Any) -> list[File]:
        import datasets
        from huggingface_hub import HfFileSystem, hf_hub_url

        splits = builder.config.data_files
        if self.split not in splits:
            raise LazyDataError(
                f"{self.name} has no split {self.split!r}; pass split= with one of {sorted(map(str, splits))}"
            )
        for option in "field", "filters":
            if getattr(builder.config, option, None):
                raise LazyDataError(
                    f"the card of {self.name} chooses its rows with {option!r}, which lazydata does not apply; "
                    "pass the result of datasets.load_dataset(..., streaming=True) as the source"
                )
        endpoint = datasets.config.HF_ENDPOINT
        filesystem: Any = HfFileSystem(endpoint=endpoint, token=self.token)
        prefix = f"hf://datasets/{self.repo}@{builder.hash}/"
        urls = sorted(splits[self.split])
        elsewhere = tuple(url for url in urls if not url.startswith(prefix))
        if not all(url.startswith(("hf://", "https://")) for url in elsewhere):
            raise LazyDataError(
                f"the card of {self.repo} names files outside the Hub; pass them yourself if you trust it"
            )
        paths = [url.removeprefix(prefix) for url in urls if url.startswith(prefix)]
        # `datasets` has just listed these folders, so the answers are usually cached.
        sizes = {
            entry["name"].split("/", 3)[3]: entry["size"]
            for folder in sorted({posixpath.dirname(path) for path in paths})
            for entry in filesystem.ls(prefix + folder)
        }
        url_of = partial(hf_hub_url, self.repo, repo_type="dataset", revision=builder.hash, endpoint=endpoint)
        headers = partial(_headers, self.token)
        files = [File(url_of(path), sizes[path], posixpath.basename(path), headers=headers) for path in paths]
        files += Locations(elsewhere, "train", None).resolve()
        if not files:
            raise LazyDataError(f"the split {self.split!r} of {self.name} has no files; choose another split")
        return files

    def _explain(self, error: Exception) -> Exception:
        """The error to raise for what the Hub client raised: `Transient` if another attempt may work."""
        from datasets.exceptions import DatasetNotFoundError
        from httpx2 import TransportError
        from huggingface_hub import is_offline_mode

        from lazydata.sources.http import Transient, raise_if_transient

        text = str(error).replace(self.token, "***") if isinstance(self.token, str) else str(error)
        if is_offline_mode():
            return LazyDataError(f"{self.repo} is not on disk and the Hub is switched off; unset HF_HUB_OFFLINE")
        # The client reports all three as one type, and its cause does not survive.
        if isinstance(error, DatasetNotFoundError) and "is a gated" in text:
            return LazyDataError(f"{self.repo} is gated; accept its terms on its Hub page, then {_LOG_IN}")
        if isinstance(error, DatasetNotFoundError) and text.startswith("Revision"):
            return LazyDataError(
                f"{self.repo} has no revision {self.revision!r}; pass a branch, tag or commit that it has, "
                "or leave revision= out"
            )
        if isinstance(error, DatasetNotFoundError):
            return LazyDataError(
                f"{self.repo} is neither a path on disk nor a Hub dataset that you can see; check the name, "
                f"and if it is private {_LOG_IN}"
            )
        if "scripts are no longer supported" in text:
            return LazyDataError(
                f"{self.repo} needs a loading script, which lazydata does not run; "
                "try its Parquet conversion with revision='refs/convert/parquet'"
            )
        if "BuilderConfig" in text or text.startswith("Config name is missing"):
            problem = f"has no config {self.config!r}" if self.config else "has several configs"
            names = text[text.find("[") : text.find("]") + 1]
            return LazyDataError(f"{self.repo} {problem}; pass one of {names} as the second argument")
        for cause in _chain(error):
            if (response := getattr(cause, "response", None)) is not None:
                try:
                    raise_if_transient(response)
                except Transient as transient:
                    return transient
            elif isinstance(cause, ConnectionError | TransportError) or "LocalEntryNotFoundError" in text:
                return Transient("no connection to the Hub, and no such path on disk", None)
        return LazyDataError(
            f"cannot resolve the Hub dataset {self.name}: {type(error).__name__}: {text!r}; "
            "check its files and card on the Hub"
        )


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__context__


def _headers(token: str | bool | None) -> dict[str, str]:
    from huggingface_hub.utils import build_hf_headers

    return build_hf_headers(token=token, library_name="lazydata")


@contextlib.contextmanager
def _without_side_effects() -> Iterator[None]:
    """Turns off the download counter and dataset viewer, which ignore `HF_ENDPOINT`, and tqdm's lasting thread."""
    from datasets import config
    from tqdm import tqdm

    before = config.HF_UPDATE_DOWNLOAD_COUNTS, config.USE_PARQUET_EXPORT, tqdm.monitor_interval
    config.HF_UPDATE_DOWNLOAD_COUNTS = config.USE_PARQUET_EXPORT = False
    tqdm.monitor_interval = 0
    try:
        yield
    finally:
        config.HF_UPDATE_DOWNLOAD_COUNTS, config.USE_PARQUET_EXPORT, tqdm.monitor_interval = before
