"""The released models that a run may use."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from fewsight.core.errors import FewsightError, MachineFault
from fewsight.core.messages import notify
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.encoders.hub.released import Released
from fewsight.encoders.network import NetworkEncoder
from fewsight.nn.build import parameter_count
from fewsight.nn.flops import inference_flops
from fewsight.workflows.run.plan import Journal
from fewsight.workflows.run.policy import Frozen, Offer


@dataclass
class Shelf:
    scaling: PixelScaling
    bands: Sequence[int] | None
    device: torch.device
    _opened: dict[str, Released] = field(default_factory=dict)
    _last: tuple[tuple[str, int], NetworkEncoder] | None = None

    def offers(self, names: Sequence[str], journal: Journal) -> list[Offer]:
        """Those that can be had. What was missing at first stays out when a run carries on."""
        failures = journal.recall("unavailable", lambda: self._failures(names))
        for name, failure in failures.items():
            notify(f"{name} is left out. {failure}", kind="a pretrained model was left out")
        if names and len(failures) == len(names):
            notify(
                "No released model could be had, so the run goes on from scratch.",
                kind="no pretrained model could be used",
            )
        return [self._offer(name) for name in names if name not in failures]

    def load(self, frozen: Frozen) -> NetworkEncoder:
        key = frozen.offer.name, frozen.size
        if self._last is None or self._last[0] != key:
            self._last = key, self.open(key[0]).encoder(frozen.size, self.scaling, self.bands, self.device)
        return self._last[1]

    def open(self, name: str) -> Released:
        if name not in self._opened:
            self._opened[name] = Released.open(name)
        return self._opened[name]

    def _failures(self, names: Sequence[str]) -> dict[str, str]:
        failures = {}
        for name in names:
            try:
                self.open(name)
            except MachineFault:
                raise
            except FewsightError as error:
                failures[name] = str(error)
        return failures

    def _offer(self, name: str) -> Offer:
        released, bands = self.open(name), 3 if self.scaling.bands == 1 else self.scaling.bands
        configs = [released.at(size) for size in released.sizes()]
        flops = {config.size: inference_flops(config, bands) for config in configs}
        return Offer(name, parameter_count(released.config, bands), flops)
