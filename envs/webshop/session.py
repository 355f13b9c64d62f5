"""Where a shopper is, and how each link moves them. Layouts decide how this is shown."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from envs.webshop.catalogue import Catalogue
from envs.webshop.products import Product

Place = Literal["start", "results", "item", "description", "features", "reviews", "done"]


class Link(NamedTuple):
    """What a click does."""

    effect: Literal["go", "turn_page", "open", "choose", "reveal"]
    place: Place = "item"
    number: int = 0
    """The result page to turn to, or the rank, from 1, of the result to open."""
    group: str = ""
    value: str = ""


@dataclass
class Session:
    catalogue: Catalogue
    instruction: str
    place: Place = "start"
    query: str = ""
    hits: list[int] = field(default_factory=list)
    page_number: int = 1
    rank: int = 0
    chosen: dict[str, str] = field(default_factory=dict)
    reveals: dict[str, int] = field(default_factory=dict)
    """How often more values of each option group were asked for."""
    reward: float = 0.0

    @property
    def product(self) -> Product:
        return self.catalogue.product(self.hits[self.rank - 1])

    @property
    def state(self) -> str:
        """All that decides what a click earns, though a page may not show it. The way there is left out."""
        if self.place in ("start", "done"):
            return self.place
        if self.place == "results":
            return f"results {self.page_number} {self.hits}"
        choices = sorted(self.chosen.items()), sorted(self.reveals.items())
        return f"{self.place} {self.hits[self.rank - 1]} {choices}"

    def results(self, per_page: int) -> dict[int, Product]:
        """The products of the current result page, by rank."""
        first = (self.page_number - 1) * per_page
        rows = self.hits[first : first + per_page]
        return {rank: self.catalogue.product(row) for rank, row in enumerate(rows, start=first + 1)}

    def search(self, query: str) -> None:
        self.place, self.query, self.page_number = "results", query, 1
        self.hits = self.catalogue.search(query)

    def follow(self, link: Link) -> None:
        match link.effect:
            case "go":
                self.place = link.place
            case "turn_page":
                self.page_number = link.number
            case "open":
                self.place, self.rank, self.chosen, self.reveals = "item", link.number, {}, {}
            case "choose":
                self.chosen[link.group] = link.value
            case "reveal":
                self.reveals[link.group] = self.reveals.get(link.group, 0) + 1
