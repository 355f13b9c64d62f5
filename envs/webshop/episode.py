"""One visit to the shop: takes actions, shows pages and pays the reward."""

from envs.base import Info, StepResult
from envs.webshop.actions import parse_action
from envs.webshop.catalogue import Catalogue
from envs.webshop.expert import Expert
from envs.webshop.goals import Goal
from envs.webshop.page import Layout
from envs.webshop.reward import purchase_reward
from envs.webshop.session import Link, Session


class Episode:
    def __init__(
        self,
        catalogue: Catalogue,
        layout: Layout,
        goal: Goal,
        prices: dict[str, float],
        fix_color_matching: bool,
    ) -> None:
        self._layout, self._goal, self._prices = layout, goal, prices
        self._fix_color_matching = fix_color_matching
        self._session = Session(catalogue, goal.instruction_text)
        self.expert = Expert(goal.instruction_text)
        self.page = layout.render(self._session, None)

    def actions(self) -> list[str]:
        """The clicks that the page offers. Any search is valid too; a page without links lists one."""
        if self._session.place == "done":
            return []
        return [f"click[{label}]" for label in self.page.links] or [self.expert.search]

    def step(self, text: str) -> StepResult:
        session, action = self._session, parse_action(text)
        if session.place == "done":
            return self._result(self.page.text)
        if action and action.verb == "search":
            session.search(action.argument)
            return self._show(None)
        link = action and (self.page.links.get(action.argument) or self.page.aliases.get(action.argument))
        if not link:
            return self._result(self._layout.reject(self.page))
        session.follow(link)
        if link.place == "done":
            product = session.product
            session.reward = purchase_reward(
                self._goal,
                product,
                session.chosen.values(),
                self._prices.get(product.asin, product.price),
                fix_color_matching=self._fix_color_matching,
            )
        return self._show(link)

    def _show(self, followed: Link | None) -> StepResult:
        self.page = self._layout.render(self._session, followed)
        self.expert.see(self.page.view)
        return self._result(self.page.text, self._session.reward)

    def _result(self, observation: str, reward: float = 0.0) -> StepResult:
        done = self._session.place == "done"
        info: Info = {"actions": self.actions(), "state": self._session.state}
        if done:
            info["success"] = self._session.reward == 1.0
        return observation, reward, done, False, info
