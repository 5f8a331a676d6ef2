"""Finds a pretrained model by name or folder, and says plainly why one cannot be had."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

from fewsight.core.budget import off_the_clock
from fewsight.core.errors import FewsightError, MachineFault
from fewsight.core.files import is_disk_fault
from fewsight.core.messages import say
from fewsight.encoders.base import BASELINES

# By name, because the hub's HTTP library differs between its versions.
_UNREACHABLE = {
    "LocalEntryNotFoundError",
    "OfflineModeIsEnabled",
    "ConnectError",
    "ConnectTimeout",
    "ProxyError",
}
_WEIGHTS = "model.safetensors"
_BROKEN_OFF = {"TransportError", "ConnectionError", "TimeoutError"}


class NotTrainableError(FewsightError):
    """The model may well serve as a frozen encoder, but no backbone of ours can hold it."""


@dataclass(frozen=True)
class ModelSource:
    """Where a pretrained model is, and its ``config.json``."""

    name: str
    """As the user wrote it."""
    location: str
    """What the model's library is asked for."""
    config: dict[str, Any]
    repository: str | None = None
    """Its name on Hugging Face, unless it is a folder."""

    @property
    def is_timm(self) -> bool:
        return "architecture" in self.config

    def fetch_weights(self) -> None:
        """Download the weights unless that was done before. It is said, and no budget counts its time."""
        # The cache also remembers a file that does not exist.
        if self.repository is None or try_to_load_from_cache(self.repository, _WEIGHTS) is not None:
            return
        with explained(self.name), off_the_clock(), suppress(errors.RemoteEntryNotFoundError):
            size = hf_hub_download(self.repository, _WEIGHTS, dry_run=True).file_size
            amount = f": {size / 1e6:,.0f} MB" if size else ""
            say(f"Downloading {self.repository} from Hugging Face{amount}. No budget counts the wait.")
            hf_hub_download(self.repository, _WEIGHTS)

    def file(self, name: str) -> Path | None:
        """Return one of a transformers model's files, fetched if need be, or ``None`` if it has none."""
        folder = Path(self.location)
        if folder.is_dir():
            return folder / name if (folder / name).exists() else None
        try:
            return Path(hf_hub_download(self.location, name))
        except errors.EntryNotFoundError:
            return None


def find_source(name: str) -> ModelSource:
    """Return the model in the folder ``name``, or of that name on the hub or in timm. No weights are read."""
    path = Path(name).expanduser()
    if path.is_dir():
        config = _read_config(name, path / "config.json")
        return ModelSource(name, f"local-dir:{path}" if "architecture" in config else str(path), config)
    if path.is_file():
        raise FewsightError(f"The encoder '{name}' is a file. Name the folder with the model's config.json.")
    if path.is_absolute() or name.startswith((".", "~")) or name.count("/") > 1:
        raise FewsightError(f"The encoder folder '{name}' does not exist. Check the path.")
    if "/" in name:
        repository = name.removeprefix("hf-hub:").removeprefix("hf_hub:")
    else:
        repository = _timm_repository(name)
    with explained(name):
        config = _read_config(name, Path(hf_hub_download(repository, "config.json")))
    if "architecture" not in config:
        return ModelSource(name, repository, config, repository)
    return ModelSource(name, f"hf-hub:{repository}" if "/" in name else name, config, repository)


def _timm_repository(name: str) -> str:
    import timm

    pretrained = timm.list_pretrained()
    if name in pretrained or (name and timm.is_model_pretrained(name)):
        return timm.get_pretrained_cfg(name).hf_hub_id or f"timm/{name}"
    nearest = get_close_matches(name, [*BASELINES, *pretrained], n=1, cutoff=0.7)
    hint = f"Did you mean {nearest[0]!r}? " if nearest else ""
    raise FewsightError(
        f"Unknown encoder '{name}'. {hint}Name a folder, a "
        f"Hugging Face model such as facebook/dinov2-small, a timm model with pretrained weights, or one of "
        f"{', '.join(BASELINES)}."
    )


def _read_config(name: str, path: Path) -> dict[str, Any]:
    try:
        config = json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError):
        config = None
    if not isinstance(config, dict) or not {"model_type", "architecture"} & set(config):
        raise FewsightError(
            f"The encoder '{name}' has no readable config.json of transformers or timm. Name a folder that "
            "`save_pretrained`, timm's `save_for_hf` or fewsight wrote."
        )
    return config


@contextmanager
def explained(name: str) -> Iterator[None]:
    """Turn whatever the hub, a file or a library raises while loading into a cause and a fix."""
    try:
        yield
    except FewsightError:
        raise
    # Damaged weights and configs surface as a dozen unrelated types, some private to the libraries.
    except Exception as error:
        chain = _causes(error)
        fault = _machine_fault(name, chain)
        raise fault or FewsightError(f"The encoder '{name}' {_reason(chain)}") from error


def _causes(error: BaseException) -> list[BaseException]:
    """Return ``error``, then what caused it, and so on."""
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in chain:
        chain.append(link)
        link = link.__cause__ or link.__context__
    return chain


def _machine_fault(name: str, chain: list[BaseException]) -> MachineFault | None:
    """Return the fault if a download began and broke off. A hub that cannot be reached is no such fault."""
    full = next(filter(is_disk_fault, chain), None)
    if full is not None:
        return MachineFault(
            f"Cannot write the download of '{name}': {getattr(full, 'strerror', full)}. Free some space or "
            "point HF_HOME elsewhere, then repeat the command."
        )
    kinds = {kind.__name__ for link in chain for kind in type(link).__mro__}
    is_short = any(str(link).startswith("Consistency check failed") for link in chain)
    if (is_short or kinds & _BROKEN_OFF) and not kinds & _UNREACHABLE:
        return MachineFault(
            f"The download of '{name}' broke off. Repeat the command to resume it, or name a local copy."
        )
    return None


def _reason(chain: list[BaseException]) -> str:
    statuses = {getattr(getattr(link, "response", None), "status_code", None) for link in chain}

    def any_is(*kinds: type[BaseException]) -> bool:
        return any(isinstance(link, kinds) for link in chain)

    if any_is(errors.GatedRepoError) or 403 in statuses:
        return (
            "is gated, or Hugging Face refused it. Check the name, accept its terms on huggingface.co and "
            "run `hf auth login`; or name a local copy."
        )
    if any_is(errors.RepositoryNotFoundError, errors.HFValidationError) or statuses & {401, 404}:
        return (
            "is neither a folder nor a model that Hugging Face will serve. Check the spelling; for a private "
            "model, run `hf auth login`."
        )
    if any(kind.__name__ in _UNREACHABLE for link in chain for kind in type(link).__mro__):
        return (
            "is not downloaded yet, and Hugging Face cannot be reached (offline). Connect once, or name a "
            "local copy."
        )
    detail = " ".join(str(chain[0]).split())[:300].rstrip(".")
    return f"cannot be loaded: {detail}. Download or save the model again."


def unfitting_weights(name: str, missing: list[str], total: int) -> FewsightError:
    """Return the error for a model of ``total`` tensors, of which its files do not fill those ``missing``."""
    return FewsightError(
        f"The weights of '{name}' do not fit its architecture: {total - len(missing)} tensors matched and "
        f"{len(missing)} are missing or misshapen, such as {missing[0]}. They would be left at random, so "
        "the model is not used. Download or save it again."
    )
