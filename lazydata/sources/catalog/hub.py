"""Resolves a split of a Hub dataset to files at one commit."""

import contextlib
import glob
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from lazydata.base.errors import LazyDataError
from lazydata.sources.base.names import format_of
from lazydata.sources.catalog import splits
from lazydata.sources.catalog.cards import config_of, no_such_config, reader_settings, with_classes
from lazydata.sources.catalog.choice import FileChoice
from lazydata.sources.catalog.hub_repo import API_SECONDS, PREFIX, HubRepo, NoRevision
from lazydata.sources.catalog.listing import Listing, Locations, warn_of_other_splits
from lazydata.sources.catalog.splits import no_such_split

_CONVERSION = "refs/convert/parquet"
# Large splits are cut into parts, and of the very largest the Hub converts only the beginning.
_CONVERTED = re.compile(
    r"(?P<config>[^/]+)/(?P<partial>partial-)?(?P<split>[^/]+?)(-part\d+)?/\d+\.parquet",
)
_FEW_FOLDERS = 16
# With more workers, the client asks for each folder by itself: quicker, but in several times the calls.
_LISTING_OPTIONS: dict[str, Any] = {"max_workers": 1}


class _Resolution(NamedTuple):
    repo: HubRepo
    sizes: dict[str, int]
    """The size of each file, by its path in the repo."""
    elsewhere: list[str]
    settings: dict[str, Any]
    doubt: str | None = None


@dataclass(frozen=True)
class HubSplit:
    repo: HubRepo
    config: str | None
    split: str
    choice: FileChoice
    release: int | None = None
    """The earlier release whose choice of files a stored run goes on with."""

    has_revisions = True

    @property
    def name(self) -> str:
        return f"{self.repo.name}:{self.config}" if self.config else self.repo.name

    def resolve(self) -> Listing:
        repo, sizes, elsewhere, settings, doubt = self._resolution()
        if not all(url.startswith(("hf://", "https://")) for url in elsewhere):
            raise LazyDataError(
                f"the card of {repo.name} names files outside the Hub; pass them yourself if you trust it"
            )
        files = repo.files(dict(sorted(sizes.items())))
        if elsewhere:
            files += Locations(tuple(elsewhere), "train", None, repo.policy).resolve().files
        if not files:
            raise LazyDataError(f"the split {self.split!r} of {self.name} has no files; choose another split")
        # Parquet and Arrow files name their classes themselves, which spares the request for the card.
        if any(format_of(file.name) in ("jsonl", "csv", "tsv") for file in files):
            files = with_classes(files, self._card(), self.config, is_chosen=self.choice != FileChoice())
        return Listing(files, settings, doubt)

    def as_released(self, release: int) -> "HubSplit":
        return replace(self, release=release)

    def commit(self) -> str:
        return self._resolution().repo.commit

    def _resolution(self) -> _Resolution:
        """Return the split's files, from the repo itself or else from its Parquet conversion."""
        repo, patterns = self.repo, self.choice.patterns
        # A conversion has no card, so `datasets` does not know its configs.
        if repo.revision == _CONVERSION and self.choice == FileChoice():
            return self._resolve_conversion(repo)
        answer = repo.answer(["config", self.config, self.choice, patterns and self._asked_split], self._ask_datasets)
        if "needs_script" in answer and repo.revision in (None, "main") and self.choice == FileChoice():
            return self._resolve_conversion(replace(repo, revision=_CONVERSION))
        if "needs_script" in answer:
            raise LazyDataError(
                f"{repo.name} needs a loading script, which lazydata does not run; leave out revision=, data_files= "
                "and data_dir= to read the Parquet conversion of its latest commit"
            )
        if "configs" in answer:
            if repo.revision and "README.md" not in (paths := repo.find("")) and any(map(_CONVERTED.fullmatch, paths)):
                return self._resolve_conversion(repo)
            raise no_such_config(repo.name, self.config, answer["configs"])
        sizes = {path: size for split in answer["splits"].values() for path, size in split.items()}
        chosen, doubt = self._paths_of_split({name: list(split) for name, split in answer["splits"].items()})
        inside = {path: sizes[path] for path in chosen if sizes[path] is not None}
        return _Resolution(repo, inside, sorted({*chosen} - inside.keys()), answer["settings"], doubt)

    @property
    def _asked_split(self) -> str:
        """The name under which `datasets` gets `data_files`."""
        return "train" if self.split == splits.ALL else self.split

    def _paths_of_split(self, paths_by_split: dict[str, list[str]]) -> tuple[list[str], str | None]:
        """Return the files of the split, given those that `datasets` found for each, and any doubt about them.

        Where no card names the files, `datasets` takes every name that it does not know for training data.
        """
        split, paths = self.split, paths_by_split.get(self.split)
        every_path = sorted({path for listed in paths_by_split.values() for path in listed})
        if paths is None and split == splits.ALL:
            return every_path, None
        if paths is not None and (self.release or split != "train" or not splits.held_out_among(paths)):
            return paths, None
        if paths is not None and self.choice.patterns:
            if not any(map(glob.has_magic, self.choice.patterns)):
                return paths, None
            paths = splits.among_matches(paths, split, self.name)
            return paths, splits.doubt_about(paths, split, self.name, of_glob=True)
        if paths is None and (split == "train" or self._card_names_files()):
            raise no_such_split(self.name, split, paths_by_split)
        if paths is not None and self._card_names_files():
            return paths, None
        names = splits.below_common_folder(every_path) if self.choice.folder else {path: path for path in every_path}
        chosen = [names[name] for name in splits.by_name(list(names), split, self.name)[0]]
        warn_of_other_splits(self.name, {*(paths or ())} - {*chosen})
        return chosen, splits.doubt_about(chosen, split, self.name)

    def _card(self) -> list[str]:
        repo = self.repo
        root = Locations((), self.split, None, repo.policy, repo.token, repo.commit, self.config)
        return repo.answer(["card"], lambda: root.card_in(PREFIX + repo.name))

    def _card_names_files(self) -> bool:
        config = None if self.choice.folder else config_of(self._card(), self.config, self.name, needs_one=False)
        return bool(config and config.patterns)

    def _ask_datasets(self) -> dict[str, Any]:
        """Return what `datasets` makes of the repo: its "splits" and "settings", or else what is in the way.

        Each split has the size of each of its files, or None for a URL outside the repo.
        """
        import datasets
        from huggingface_hub import HfFileSystem

        repo, (patterns, folder) = self.repo, self.choice
        try:
            with _without_side_effects():
                config = datasets.load_dataset_builder(
                    repo.name,
                    self.config,
                    data_dir=folder,
                    data_files=patterns
                    and {self._asked_split: [narrow for wide in patterns for narrow in self._narrow_pattern(wide)]},
                    revision=repo.commit,
                    token=repo.token,
                    storage_options={"hf": dict(_LISTING_OPTIONS)},
                ).config
        except (RuntimeError, ValueError, FileNotFoundError) as error:
            if "scripts are no longer supported" in (text := str(error)):
                return {"needs_script": True}
            if "BuilderConfig" in text or text.startswith("Config name is missing"):
                return {"configs": text[text.find("[") : text.find("]") + 1]}
            if self.choice != FileChoice() and re.search("Unable to find|data files?\\b", text):
                # The client takes a file for missing if the Hub fails to answer.
                if "Unable to find" in text and patterns and all(map(self._has_file, patterns)):
                    raise ConnectionError from error
                raise LazyDataError(f"{repo.name} has no data file there; check data_files= and data_dir=") from None
            raise
        if not config.data_files:  # With no Hub in reach, `datasets` falls back on a copy that it converted earlier.
            raise ConnectionError
        filesystem: Any = HfFileSystem(endpoint=datasets.config.HF_ENDPOINT, token=repo.token, **_LISTING_OPTIONS)
        prefix = f"{PREFIX}{repo.name}@{repo.commit}/"
        folders = {
            posixpath.dirname(url) for urls in config.data_files.values() for url in urls if url.startswith(prefix)
        }
        # `datasets` has just listed these folders, so the answers are usually cached.
        sizes = {
            f"hf://{entry['name']}": entry["size"]
            for listed_folder in sorted(folders)
            for entry in filesystem.ls(listed_folder)
        }
        listed = {
            str(split): {url.removeprefix(prefix): sizes[url] if url.startswith(prefix) else None for url in urls}
            for split, urls in config.data_files.items()
        }
        return {"splits": listed, "settings": reader_settings(vars(config))}

    def _has_file(self, name: str) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return self.repo.info(posixpath.join(self.choice.folder or "", name))["type"] == "file"
        return False

    def _narrow_pattern(self, pattern: str) -> list[str]:
        """Return a pattern for each folder that `pattern` matches.

        Given `pattern` itself, fsspec would list all that is above its first wildcard.
        """
        from lazydata.sources.transport.stores import entries_at

        folders, name = posixpath.split(pattern)
        if "**" in folders or not (glob.has_magic(folders) and glob.has_magic(name)):
            return [pattern]
        root = posixpath.join(self.choice.folder or "", "")
        matched_folders = [
            path for path, entry in entries_at(self.repo, root + folders)[1].items() if entry["type"] != "file"
        ]
        if not 0 < len(matched_folders) <= _FEW_FOLDERS or any(
            re.search(r"(^|/)(\.|__)", path) for path in matched_folders
        ):
            return [pattern]
        return [f"{glob.escape(path.removeprefix(root))}/{name}" for path in matched_folders]

    def _resolve_conversion(self, repo: HubRepo) -> _Resolution:
        """Return the split's files in a repo that holds the Hub's Parquet conversion."""
        entries = {}
        with contextlib.suppress(NoRevision):
            entries = repo.find("")
        shards = list(filter(None, map(_CONVERTED.fullmatch, entries)))
        if not shards:
            raise LazyDataError(
                f"{repo.name} has no Parquet conversion ({_CONVERSION}), and lazydata runs no loading script; "
                "pass the URLs of its data files, or a copy of it in Parquet"
            )
        configs = sorted({match["config"] for match in shards})
        config = self.config or (configs[0] if len(configs) == 1 else "default")
        if config not in configs:
            raise no_such_config(repo.name, self.config, configs)
        shards = [match for match in shards if match["config"] == config]
        split_shards = [match for match in shards if match["split"] == self.split]
        if not split_shards:
            raise no_such_split(self.name, self.split, {match["split"] for match in shards})
        if whole := {match[0]: entries[match[0]]["size"] for match in split_shards if not match["partial"]}:
            return _Resolution(repo, whole, [], {})
        raise LazyDataError(
            f"the Hub has converted only the beginning of {self.name} to Parquet, and lazydata runs no loading "
            f"script; to read that part, pass '{PREFIX}{repo.name}@{_CONVERSION}/{config}/partial-{self.split}*/*'"
        )


@contextlib.contextmanager
def _without_side_effects() -> Iterator[None]:
    """Turn off the download counter and dataset viewer, which ignore `HF_ENDPOINT`, and tqdm's lasting thread."""
    from datasets import config
    from huggingface_hub import constants
    from tqdm import tqdm

    settings = [
        (config, "HF_UPDATE_DOWNLOAD_COUNTS", False),
        (config, "USE_PARQUET_EXPORT", False),
        (tqdm, "monitor_interval", 0),
        (constants, "HF_HUB_ETAG_TIMEOUT", max(API_SECONDS, constants.HF_HUB_ETAG_TIMEOUT)),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, value in settings:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield
