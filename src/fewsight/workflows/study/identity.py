"""A cell's identity: everything that decides its encoder. Its hash names the cell's folder.

A cell is stale when its identity changes. So an identity must stay as release 0.1.0 computed it wherever the
result is the same, and a later option counts only where it departs from what that release did.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from fewsight.core.config import identity
from fewsight.data import splits_0_1
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.transforms.resizing import Fit
from fewsight.encoders.baselines import BASELINE_VERSION
from fewsight.encoders.loading import encoder_version
from fewsight.evaluation.label_faults import contradicted_digests
from fewsight.methods.registry import parse_method
from fewsight.training.recipe import plugin_versions, raised_versions
from fewsight.workflows.study.cells import digest
from fewsight.workflows.study.sources import StudyData
from fewsight.workflows.study.spec import CellOptions

# Options that count by what they resolve to: settings, fingerprints or fits.
_RESOLVED_OPTIONS = {
    "data",
    "test",
    "images",
    "recipe",
    "baseline",
    "init",
    "teacher",
    "curation_recipe",
    "edited",
    "fit",
    "curation_fit",
}
_NO_BUILT_IN_BASE = ""
# Release 0.1.0 named a cell by a digest of its method's source, which was the same under Python 3.11 to
# 3.13. The digests are now only fixed names, kept so that its cells are still found. A new method needs none.
_DIGESTS_OF_0_1 = {
    "aim": "1615ad9c4526911c",
    "barlow": "acc6039045958e6d",
    "barlow+sgc": "4397b95d92f55361",
    "beit": "ceb7c5a2f2d1d744",
    "byol": "bf49f5b891566de2",
    "byol+sgc": "e227f35d41bd7e66",
    "dino": "191de43f8958e66d",
    "dino+sgc": "8137a486e52ed9ac",
    "distil": "b51b17fd4dad5476",
    "ibot": "4ee00e92cc39dcc5",
    "ibot+sgc": "b560d6c47ae19b58",
    "mae": "61f165fb332502f5",
    "simclr": "e0c93f0b7971bb18",
    "simclr+sgc": "a02615885b1ce7ce",
    "supervised": "fb9b1147103762ca",
    "xtra": "cbfe0cbe9bdf6e97",
    # A plugin had the digest of the class that it derives from.
    _NO_BUILT_IN_BASE: "798fc4a83895b1ae",
    "joint_embedding": "8f2c67d7fee07d94",
    "joint_embedding+sgc": "22e687b4d226a2da",
}


def training_identity(
    options: CellOptions,
    settings: Mapping[str, Any],
    holds_out: bool,
    pool: ImageDataset | None,
    fingerprints: Mapping[str, str],
    sources: StudyData,
) -> dict[str, Any]:
    """Return the identity of a cell that trains an encoder, or scores a frozen one.

    Args:
        settings: Its resolved recipe, as dotted keys.
        pool: The images that it may train on, unless they are missing.
        fingerprints: Those of its init and teacher.
    """
    decisive = {key: value for key, value in settings.items() if _decides(key, options)}
    curating = {
        "curate_by": options.curate_by if options.selection == "balanced" else "",
        "diversity": "" if options.encoder else settings.get("probe.diversity", ""),
    }
    fits = _changed_fit("fit", options.fit, options.frozen_encoders, sources)
    for name in filter(None, curating.values()):
        fits |= _changed_fit("curation_fit", options.curation_fit, [name], sources)

    data: dict[str, str | None] = {"images": None, **fingerprints}
    if pool is not None:
        data["images"] = pool.fingerprint()
        for role, name in {"encoder": options.encoder, **curating}.items():
            if name not in ("", "default"):
                data[role] = encoder_version(sources.file_or_name(name))

    found: dict[str, Any] = {
        "settings": decisive | identity(options, _RESOLVED_OPTIONS) | fits | {"holds_out": holds_out},
        "data": data,
        "code": _code_identity(settings, options),
    }
    if plugins := plugin_versions(decisive):
        found["plugins"] = plugins
    return found


def comparison_identity(
    options: CellOptions,
    settings: Mapping[str, Any],
    datasets: Sequence[ImageDataset],
    versions: Mapping[str, str],
    sources: StudyData,
) -> dict[str, Any]:
    """Return the identity of a ``compare`` or ``sensitivity`` cell, given its encoders' ``versions``."""
    data = {f"images {place}": images.fingerprint() for place, images in enumerate(datasets)}
    if datasets and splits_0_1.in_force() and _was_misjudged(datasets[0]):
        data["copies"] = "kept apart"
    fits = _changed_fit("fit", options.fit, options.frozen_encoders, sources)
    return {
        "settings": {**settings, **identity(options, _RESOLVED_OPTIONS), **fits},
        "data": {**data, **versions},
        "code": "",
    }


def _changed_fit(key: str, given: Fit | None, encoders: Sequence[str], sources: StudyData) -> dict[str, str]:
    """Return the fit of these encoders under ``key``, or nothing if it is the one of release 0.1.0."""
    fit = sources.fit_for(given, encoders) or "stretch"
    return {} if fit == sources.fit_of_0_1(encoders) else {key: fit}


def _was_misjudged(images: ImageDataset) -> bool:
    """Return whether release 0.1.0 cross-validated these images with copies on both sides, or at odds."""
    return not splits_0_1.is_sound_for(images) or bool(len(contradicted_digests([images])))


def _decides(key: str, options: CellOptions) -> bool:
    """Return whether a setting bears on the encoder. Probes are part of a scoring's own key."""
    if options.encoder:
        return options.encoder == "random" and (key.startswith("backbone.") or key == "whiten")
    return key == "probe.diversity" or not key.startswith(("speed.", "probe."))


def _code_identity(settings: Mapping[str, Any], options: CellOptions) -> str:
    """Return a text that changes when a built-in part that the cell uses has its version raised."""
    versions = raised_versions(settings)
    if options.encoder:
        # Nothing is trained, so only the backbone of the untrained baseline can matter.
        is_untrained = options.encoder == "random"
        versions = {part: n for part, n in versions.items() if is_untrained and part.startswith("backbone")}
        if is_untrained and settings["backbone.kind"] != "vit":
            versions["baseline"] = BASELINE_VERSION
    code = "" if options.encoder else _digest_of_0_1(settings["method"])
    return code + "".join(f", {part} {version}" for part, version in sorted(versions.items()))


def _digest_of_0_1(method: str) -> str:
    kind, with_sgc = parse_method(method)
    nearest_built_in = next(iter(kind.built_in_versions()), _NO_BUILT_IN_BASE)
    return _DIGESTS_OF_0_1.get(nearest_built_in + ("+sgc" if with_sgc else ""), "")


def what_changed(before: Mapping[str, Any], after: Mapping[str, Any]) -> str:
    """Say in words how two identities of a cell differ."""
    names = {
        "settings": "its settings",
        "data": "its data",
        "code": "its method's code",
        "plugins": "a plugin's code",
    }
    changed = [name for key, name in names.items() if digest(before.get(key)) != digest(after.get(key))]
    return f"{' and '.join(changed) or 'its evaluation'} changed"
