"""What stands for our code in a cell's identity: explicit versions, and the digests of release 0.1.0."""

from collections.abc import Mapping
from typing import Any

from fewsight.methods.registry import parse_method
from fewsight.training.recipe import raised_versions
from fewsight.workflows.study.spec import CellOptions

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


def code_identity(settings: Mapping[str, Any], options: CellOptions) -> str:
    """Return a text that changes when a built-in part that the cell uses has its version raised."""
    versions = raised_versions(settings)
    if options.encoder:
        # Nothing is trained, so only the backbone of the untrained baseline can matter.
        is_untrained = options.encoder == "random"
        versions = {part: n for part, n in versions.items() if is_untrained and part.startswith("backbone")}
    code = "" if options.encoder else _digest_of_0_1(settings["method"])
    return code + "".join(f", {part} {version}" for part, version in sorted(versions.items()))


def _digest_of_0_1(method: str) -> str:
    kind, with_sgc = parse_method(method)
    nearest_built_in = next(iter(kind.built_in_versions()), _NO_BUILT_IN_BASE)
    return _DIGESTS_OF_0_1.get(nearest_built_in + ("+sgc" if with_sgc else ""), "")
