"""The published suites: their tasks, each task's expected size, and each suite's probe."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from fewsight.data.layouts.folder import list_folder
from fewsight.data.suites import readers


@dataclass(frozen=True)
class SuiteTask:
    """One data set of a suite, with the counts that are published for it."""

    name: str
    folders: tuple[str, ...]
    """Where it may lie under the suite's root."""
    source: str
    """Where a user can get it."""
    classes: int | None = None
    train: int | None = None
    """The number of training images, with those of any validation split."""
    test: int | None = None
    category: str = ""
    read: readers.Reader = list_folder
    test_share: float = 0.2
    """The share that is drawn as the test set, where the data come without a split."""
    validation_share: float = 0.0
    """The share that is then set aside unused, as the paper's validation set."""
    draws_classes: bool = False
    """Whether to draw its classes, as its paper does not publish which it took."""
    downloads: tuple[tuple[str, Mapping[str, Any]], ...] = ()
    """torchvision's data sets, with their arguments."""


@dataclass(frozen=True)
class Suite:
    """Tasks that are scored together, by one protocol."""

    name: str
    tasks: tuple[SuiteTask, ...]
    protocol: str
    settings: Mapping[str, Any] = field(default_factory=dict)
    """The settings of the paper's probe."""


def _splits(name: str, *splits: str) -> tuple[tuple[str, Mapping[str, Any]], ...]:
    return tuple((name, {"split": split}) for split in splits)


_VTAB_CLASSES = {
    "natural": {
        "caltech101": 102, "cifar": 100, "dtd": 47, "oxford_flowers102": 102, "oxford_iiit_pet": 37,
        "sun397": 397, "svhn": 10,
    },
    "specialised": {"patch_camelyon": 2, "eurosat": 10, "resisc45": 45, "diabetic_retinopathy": 5},
    "structured": {
        "clevr_count": 8, "clevr_dist": 6, "dmlab": 6, "kitti": 4, "dsprites_loc": 16, "dsprites_ori": 16,
        "smallnorb_azi": 18, "smallnorb_ele": 9,
    },
}  # fmt: skip
_VTAB_OTHER_NAMES = {
    "cifar": ("cifar100", "cifar_100"),
    "oxford_flowers102": ("flowers102",),
    "oxford_iiit_pet": ("pets",),
    "diabetic_retinopathy": ("retinopathy",),
    "clevr_dist": ("clevr_distance",),
    "kitti": ("kitti_dist", "kitti_distance"),
    "dsprites_loc": ("dsprites_position", "dsprites_location"),
    "dsprites_ori": ("dsprites_orientation",),
    "smallnorb_azi": ("smallnorb_azimuth",),
    "smallnorb_ele": ("smallnorb_elevation",),
}
_VTAB_SOURCE = "the export with list files that github.com/JieShibo/PETL-ViT links to"
_VTAB = tuple(
    SuiteTask(name, (name, *_VTAB_OTHER_NAMES.get(name, ())), _VTAB_SOURCE, classes, 1000, category=category)
    for category, tasks in _VTAB_CLASSES.items()
    for name, classes in tasks.items()
)


def _wilds(name: str, folder: str, classes: int, train: int, test: int) -> SuiteTask:
    return SuiteTask(
        name, (folder,), "wilds.stanford.edu", classes, train, test, read=readers.scored_on_validation
    )


_IMAGENET = SuiteTask(
    "imagenet-1k",
    ("imagenet", "imagenet-1k", "ILSVRC2012"),
    "image-net.org, with train and val sorted into class folders",
    1000,
    1_281_167,
    50_000,
    read=readers.scored_on_validation,
)
_FOOD = SuiteTask(
    "food101",
    ("food-101", "food101"),
    "data.vision.ee.ethz.ch/cvl/datasets_extra/food-101",
    101,
    75_750,
    25_250,
    read=readers.food101,
    downloads=(("Food101", {}),),
)
_EUROSAT = SuiteTask(
    "eurosat",
    ("eurosat/2750", "EuroSAT_RGB", "eurosat", "2750"),
    "github.com/phelber/EuroSAT",
    10,
    16_200,
    5400,
    validation_share=0.2,
    downloads=(("EuroSAT", {}),),
)
_RESISC = SuiteTask(
    "resisc45",
    ("NWPU-RESISC45", "resisc45"),
    'the authors of "Remote Sensing Image Scene Classification: Benchmark and State of the Art"',
    45,
    25_200,
    6300,
)
_CIFAR = "cs.toronto.edu/~kriz/cifar.html"
_RECOGNITION = (
    _IMAGENET,
    SuiteTask(
        "inat18",
        ("inat18", "inaturalist2018"),
        "github.com/visipedia/inat_comp",
        8142,
        437_513,
        24_426,
        read=readers.inaturalist,
    ),
    SuiteTask(
        "cifar10",
        ("cifar-10-batches-py", "cifar10"),
        _CIFAR,
        10,
        50_000,
        10_000,
        downloads=(("CIFAR10", {}),),
    ),
    SuiteTask(
        "cifar100",
        ("cifar-100-python", "cifar100"),
        _CIFAR,
        100,
        50_000,
        10_000,
        downloads=(("CIFAR100", {}),),
    ),
    _FOOD,
    SuiteTask(
        "dtd",
        ("dtd/dtd", "dtd"),
        "robots.ox.ac.uk/~vgg/data/dtd",
        47,
        3760,
        1880,
        read=readers.dtd,
        downloads=(("DTD", {}),),
    ),
    SuiteTask(
        "pets",
        ("oxford-iiit-pet", "pets"),
        "robots.ox.ac.uk/~vgg/data/pets",
        37,
        3680,
        3669,
        read=readers.pets,
        downloads=(("OxfordIIITPet", {}),),
    ),
    SuiteTask(
        "cars",
        ("stanford_cars", "cars"),
        "a mirror of Stanford Cars, whose own site has closed",
        196,
        8144,
        8041,
        read=readers.cars,
    ),
    _wilds("iwildcam", "iwildcam_v2.0", 182, 129_809, 14_961),
    _wilds("camelyon17", "camelyon17_v1.0", 2, 302_436, 34_904),
    SuiteTask(
        "pcam",
        ("pcam",),
        "github.com/basveeling/pcam",
        2,
        262_144,
        32_768,
        read=readers.scored_on_validation,
        downloads=_splits("PCAM", "train", "val"),
    ),
    _wilds("rxrx1", "rxrx1_v1.0", 1139, 40_612, 9854),
    _EUROSAT,
    _wilds("fmow", "fmow_v1.1", 62, 76_863, 19_915),
    SuiteTask(
        "infograph",
        ("domainnet", "infograph"),
        "ai.bu.edu/M3SDA",
        345,
        36_023,
        15_582,
        read=readers.infograph,
    ),
)
_REMOTE_SENSING = (
    SuiteTask(
        "uc-merced",
        ("UCMerced_LandUse/Images", "uc-merced"),
        "weegee.vision.ucmerced.edu/datasets/landuse.html",
        21,
        1680,
        420,
    ),
    _RESISC,
    _EUROSAT,
    SuiteTask(
        "brick-kiln",
        ("brick-kiln", "brick_kiln"),
        "SustainBench or GEO-Bench, saved as class folders of images",
        2,
    ),
)
_SGC = (
    replace(_IMAGENET, name="imagenet-25", classes=25, train=None, test=1250, draws_classes=True),
    _RESISC,
    SuiteTask(
        "caltech256",
        ("caltech256/256_ObjectCategories", "256_ObjectCategories", "caltech256"),
        "data.caltech.edu",
        257,
        24_385,
        6222,
        test_share=6222 / 30_607,
        downloads=(("Caltech256", {}),),
    ),
    _FOOD,
    replace(_IMAGENET, name="imagenet-100", classes=100, train=None, test=5000, draws_classes=True),
    _IMAGENET,
)
_KS = (1, 3, 5, 10, 20, 50, 100, 200)
_ALL = (
    Suite("vtab-1k", _VTAB, "linear-sgd", {"probe.sgd_epochs": 90}),
    Suite("recognition-15", _RECOGNITION, "attentive"),
    Suite("remote-sensing", _REMOTE_SENSING, "knn", {"probe.k_choices": _KS, "probe.bootstrap": 1000}),
    Suite("sgc", _SGC, "linear"),
)
SUITES = {suite.name: suite for suite in _ALL}
