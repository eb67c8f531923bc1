"""Resolves a split of a Hub dataset to files at one commit."""

import contextlib
import os
import posixpath
import re
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from lazydata.cache import Cache
from lazydata.errors import LazyDataError
from lazydata.sources.base.files import File
from lazydata.sources.base.policy import Policy
from lazydata.sources.base.session import Session
from lazydata.sources.catalog.listing import Locations

_LOG_IN = "run `hf auth login` or pass token="
_CONVERSION = "refs/convert/parquet"
# Large splits are cut into parts, and of the very largest the Hub converts only the beginning.
_CONVERTED = re.compile(
    r"(?P<config>[^/]+)/(?P<partial>partial-)?(?P<split>[^/]+?)(-part\d+)?/\d+\.parquet",
)
# One resolution at a time in each process, as it changes the settings of `datasets` for a while.
_locks: dict[int, threading.RLock] = {}
_builders, _trees, _resolved = Cache(), Cache(), Cache()


class _Resolution(NamedTuple):
    commit: str
    files: list[File]
    format_options: dict[str, Any]


@dataclass(frozen=True)
class HubSplit:
    """A process resolves each repo, config and revision once, so all its sources see the same commit."""

    repo: str
    config: str | None
    split: str
    revision: str | None
    token: str | bool | None = field(repr=False)
    policy: Policy = field(default_factory=Policy, compare=False)

    has_revisions = True

    @property
    def name(self) -> str:
        return f"{self.repo}:{self.config}" if self.config else self.repo

    def resolve(self) -> list[File]:
        return self._resolution().files

    def format_options(self) -> dict[str, Any]:
        return self._resolution().format_options

    def commit(self) -> str:
        return self._resolution().commit

    def _resolution(self) -> _Resolution:
        from lazydata.sources.transport.http import retry

        with _locks.setdefault(os.getpid(), threading.RLock()), contextlib.closing(Session()) as session:
            subject, patience = f"the Hub dataset {self.repo}", self.policy.patience
            find = partial(retry, self._attempt, subject, session, patience=patience, first_contact=True)
            return _resolved.load(self, find)

    def _attempt(self) -> _Resolution:
        try:
            return self._find()
        except LazyDataError:
            raise
        except Exception as error:  # `datasets` raises a dozen built-in types.
            raise self._explain(error) from None

    def _find(self) -> _Resolution:
        """A conversion has no card, so `datasets` does not know its configs."""
        if self.revision == _CONVERSION:
            return self._converted(_CONVERSION)
        try:
            builder = _builders.load((self.repo, self.config, self.revision, self.token), self._builder)
        except (RuntimeError, ValueError) as error:
            if "scripts are no longer supported" in str(error) and self.revision in (None, "main"):
                return self._converted(_CONVERSION)
            if "BuilderConfig" in str(error) and self.revision and self._is_conversion(self.revision):
                return self._converted(self.revision)
            raise
        rows_key = getattr(builder.config, "field", None)
        return _Resolution(str(builder.hash), self._list(builder), {"field": str(rows_key)} if rows_key else {})

    def _is_conversion(self, revision: str) -> bool:
        paths = self._tree(revision)[1]
        return "README.md" not in paths and any(map(_CONVERTED.fullmatch, paths))

    def _tree(self, revision: str) -> tuple[str, dict[str, int]]:
        """The commit of `revision`, and the size of each of its files."""
        from huggingface_hub import HfApi, RepoFile
        from huggingface_hub.errors import RevisionNotFoundError

        def ask() -> tuple[str, dict[str, int]]:
            api = HfApi(token=self.token)
            try:
                commit = str(api.dataset_info(self.repo, revision=revision, expand=["sha"]).sha)
            except RevisionNotFoundError:
                return revision, {}
            entries = api.list_repo_tree(self.repo, repo_type="dataset", revision=commit, recursive=True)
            return commit, {entry.path: entry.size for entry in entries if isinstance(entry, RepoFile)}

        return _trees.load((self.repo, revision, self.token), ask)

    def _converted(self, revision: str) -> _Resolution:
        commit, sizes = self._tree(revision)
        found = list(filter(None, map(_CONVERTED.fullmatch, sorted(sizes))))
        if not found:
            raise LazyDataError(
                f"{self.repo} has no Parquet conversion ({_CONVERSION}), and lazydata runs no loading script; "
                "pass the URLs of its data files, or a copy of it in Parquet"
            )
        configs = sorted({match["config"] for match in found})
        config = self.config or (configs[0] if len(configs) == 1 else "default")
        if config not in configs:
            raise self._no_such_config(configs)
        found = [match for match in found if match["config"] == config]
        ours = [match for match in found if match["split"] == self.split]
        if not ours:
            raise self._no_such_split({match["split"] for match in found})
        if whole := [match[0] for match in ours if not match["partial"]]:
            return _Resolution(commit, self._files(commit, whole, sizes), {})
        raise LazyDataError(
            f"the Hub has converted only the beginning of {self.name} to Parquet, and lazydata runs no loading "
            f"script; to read that part, pass 'hf://datasets/{self.repo}@{_CONVERSION}/{config}/partial-{self.split}*/*'"
        )

    def _files(self, commit: str, paths: list[str], sizes: dict[str, int]) -> list[File]:
        from huggingface_hub import hf_hub_url

        url_of = partial(hf_hub_url, self.repo, repo_type="dataset", revision=commit)
        headers = partial(_headers, self.token)
        return [File(url_of(path), sizes[path], posixpath.basename(path), headers=headers) for path in paths]

    def _no_such_config(self, names: object) -> LazyDataError:
        problem = f"has no config {self.config!r}" if self.config else "has several configs"
        return LazyDataError(f"{self.repo} {problem}; pass one of {names} as the second argument")

    def _no_such_split(self, splits: Iterable[object]) -> LazyDataError:
        return LazyDataError(
            f"{self.name} has no split {self.split!r}; pass split= with one of {sorted(map(str, splits))}"
        )

    def _builder(self) -> Any:
        import datasets

        with _without_side_effects():
            builder = datasets.load_dataset_builder(self.repo, self.config, revision=self.revision, token=self.token)
        if not builder.config.data_files:
            # With no Hub in reach, `datasets` falls back on a copy that it converted earlier.
            raise ConnectionError
        return builder

    def _list(self, builder: Any) -> list[File]:
        import datasets
        from huggingface_hub import HfFileSystem

        splits = builder.config.data_files
        if self.split not in splits:
            raise self._no_such_split(splits)
        if getattr(builder.config, "filters", None):
            raise LazyDataError(
                f"the card of {self.name} chooses its rows with 'filters', which lazydata does not apply; "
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
        files = self._files(builder.hash, paths, sizes) + Locations(elsewhere, "train", None, self.policy).resolve()
        if not files:
            raise LazyDataError(f"the split {self.split!r} of {self.name} has no files; choose another split")
        return files

    def _explain(self, error: Exception) -> Exception:
        """The error to raise for what the Hub client raised: `Transient` if another attempt may work."""
        from datasets.exceptions import DatasetNotFoundError
        from httpx2 import TransportError
        from huggingface_hub import is_offline_mode

        from lazydata.sources.transport.http import Transient, raise_if_transient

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
                "leave revision= out to read the Parquet conversion of its latest commit"
            )
        if "BuilderConfig" in text or text.startswith("Config name is missing"):
            return self._no_such_config(text[text.find("[") : text.find("]") + 1])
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
