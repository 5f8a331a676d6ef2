"""The cost proxy of the supplement to "Sample- and Parameter-Efficient Auto-Regressive Image Models"."""

from pydantic import computed_field

from fewsight.core.results import Record


class ProxyCost(Record):
    """Parameters · samples · epochs · views² · tokens².

    It is no FLOP count: real cost is linear in views and nearly so in tokens, and the proxy ignores
    local crops, teachers, decoders and dropped tokens.
    """

    name: str
    parameters: float
    samples: float
    epochs: float
    views: float
    tokens: float

    @computed_field  # type: ignore[prop-decorator]
    @property
    def cost(self) -> float:
        return self.parameters * self.samples * self.epochs * self.views**2 * self.tokens**2


TABLE_8 = [
    ProxyCost(name="DINO", parameters=85e6, samples=1.2e6, epochs=800, views=2, tokens=768),
    ProxyCost(name="iBOT", parameters=307e6, samples=1.2e6, epochs=250, views=2, tokens=196),
    ProxyCost(name="BEiT", parameters=307e6, samples=14e6, epochs=150, views=1, tokens=256),
    ProxyCost(name="MAE", parameters=632e6, samples=1.2e6, epochs=1600, views=1, tokens=256),
    ProxyCost(name="AIM", parameters=632e6, samples=2e9, epochs=2.5, views=1, tokens=256),
    ProxyCost(name="XTRA", parameters=632e6, samples=14e6, epochs=100, views=1, tokens=256),
]
