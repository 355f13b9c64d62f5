"""A scripted shopper that is given the instruction and the pages' views, and nothing else."""

import math

from envs.webshop.actions import as_argument
from envs.webshop.instruction import read_instruction
from envs.webshop.page import BUY, Listing, View
from envs.webshop.reward import fuzzy_match
from envs.webshop.terms import terms_of

# Tuned on the training goals of the 1,000 products.
_QUERY_WORDS = 16
_ITEMS_TO_TRY = 2
_TITLE_BONUS = 3  # these three count in places of the ranking
_TOO_DEAR_COST = 10
_TOO_CHEAP_COST = 5
_GOOD_SEARCH = 0.8  # the share of its own terms for the product that another search must hold
_BUDGET_SLACK = 40  # a product this many dollars under the limit is seldom the one that was meant


class Expert:
    """Searches once, opens the likeliest result, tries another if it lacks an option, chooses and buys."""

    def __init__(self, instruction: str) -> None:
        self._wish = read_instruction(instruction)
        words = self._wish.product.replace(",", "").split()[:_QUERY_WORDS]
        self._query = as_argument(" ".join([*words, *self._wish.options.values()])) or "product"
        self._terms = set(terms_of(self._wish.product))
        self._searched_for = set(terms_of(" ".join(words)))
        self._view = View("start")
        self._listings: list[Listing] = []
        self._items: dict[str, View] = {}

    @property
    def search(self) -> str:
        return f"search[{self._query}]"

    def see(self, view: View) -> None:
        if view.query != self._view.query:  # the same labels now open other items
            self._listings, self._items = [], {}
        self._view = view
        if self._on_good_search():
            if view.place == "results":
                self._listings = view.listings
            elif view.place == "item":
                self._items[view.item] = view

    def act(self) -> str:
        view = self._view
        if not self._on_good_search() or not self._listings:
            return self.search
        if view.place == "results":
            return f"click[{self._best_item()}]"
        if view.place != "item" or not (view.item == self._best_item() or self._will_do(view)):
            return f"click[{view.back}]"
        pending = [label for label in self._choices(view) if label not in view.chosen]
        return f"click[{[*self._reveals(view), *pending, BUY][0]}]"

    def _on_good_search(self) -> bool:
        """A learner's search need not be the expert's, word for word."""
        query, wanted = self._view.query, self._searched_for
        is_close = bool(wanted) and len(wanted.intersection(terms_of(query))) >= _GOOD_SEARCH * len(wanted)
        return (query == self._query or is_close) and self._view.page_number == 1

    def _will_do(self, item: View) -> bool:
        """Its second choice, which another player opened first, is not worth the way back."""
        return bool(self._wish.options) and not self._missing(item) and item.item in self._shortlist()

    def _shortlist(self) -> list[str]:
        ranked = sorted(enumerate(self._listings), key=lambda pair: pair[0] + self._demotion(pair[1]))
        return [listing.label for _, listing in ranked[:_ITEMS_TO_TRY]]

    def _best_item(self) -> str:
        shortlist = self._shortlist()
        for label in shortlist:
            item = self._items.get(label)
            if item is None or self._reveals(item) or not self._missing(item):
                return label
        # On a tie the later one wins: it is open already.
        return min(reversed(shortlist), key=lambda label: len(self._missing(self._items[label])))

    def _demotion(self, listing: Listing) -> float:
        limit = self._wish.price_limit
        overlap = len(self._terms.intersection(terms_of(listing.title))) / max(len(self._terms), 1)
        too_dear = sum(listing.prices) / len(listing.prices) > limit
        too_cheap = max(listing.prices) < limit - _BUDGET_SLACK < math.inf
        return _TOO_DEAR_COST * too_dear + _TOO_CHEAP_COST * too_cheap - _TITLE_BONUS * overlap

    def _missing(self, item: View) -> list[str]:
        """The groups whose wanted value the item has not shown."""
        return [
            group
            for group, value in self._wish.options.items()
            if value not in map(as_argument, item.options.get(group, []))
        ]

    def _reveals(self, item: View) -> list[str]:
        return [item.more[group] for group in self._missing(item) if group in item.more]

    def _choices(self, item: View) -> list[str]:
        """At most one label for each group, in the page's order."""
        choices = (self._choice(group, labels) for group, labels in item.options.items())
        return [label for label in choices if label is not None]

    def _choice(self, group: str, labels: list[str]) -> str | None:
        if value := self._wish.options.get(group):
            exact = [label for label in labels if as_argument(label) == value]
            return next(iter(exact or [label for label in labels if fuzzy_match(label, value)]), None)
        if self._wish.options:
            return None
        # A person's instruction names no groups: take the value whose words it mentions most.

        def mentioned(label: str) -> tuple[float, int]:
            terms = set(terms_of(label))
            return len(terms & self._terms) / max(len(terms), 1), len(terms)

        best = max(labels, key=mentioned, default=None)
        return best if best is not None and mentioned(best)[0] >= 0.5 else None
