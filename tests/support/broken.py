"""One sound environment, and many that are each broken in one way."""

import itertools
import random
import time

from envs import UserError

COUNTER = itertools.count()


class Sound:
    system_prompt = "choose the door"
    in_process = True

    def reset(self, seed=None, options=None):
        self.number, self.turns = self.draw(seed, options["split"]), 0
        return f"door {self.number}", {"task": self.number}

    def draw(self, seed, split):
        return 3 * random.Random(seed).randrange(30) + ["train", "val", "test"].index(split)

    def step(self, action):
        self.turns += 1
        won, over = action == "left", self.turns == 2
        return "world", float(won), over, False, {"success": won} if over else {}

    def expert(self):
        return "left"


class OldGym(Sound):
    def step(self, action):
        observation, reward, over, _, info = super().step(action)
        return observation, reward, over, info


class NoInfo(Sound):
    def reset(self, seed=None, options=None):
        return super().reset(seed, options)[0]


class NoSeed(Sound):
    def reset(self):
        return "hello", {}


class NotText(Sound):
    def step(self, action):
        return [1, 2], *super().step(action)[1:]


class NoTask(Sound):
    def reset(self, seed=None, options=None):
        return super().reset(seed, options)[0], {}


class NoSuccess(Sound):
    def step(self, action):
        return *super().step(action)[:4], {}


class NaNReward(Sound):
    def step(self, action):
        return "world", float("nan"), *super().step(action)[2:]


class Fragile(Sound):
    def step(self, action):
        return super().step(action.split()[0])


class Hanging(Sound):
    in_process = False

    def step(self, action):
        time.sleep(600)


class Unseeded(Sound):
    def draw(self, seed, split):
        return next(COUNTER)


class Moody(Sound):
    def step(self, action):
        return f"world {next(COUNTER)}", *super().step(action)[1:]


class OneSplit(Sound):
    def draw(self, seed, split):
        return super().draw(seed, "train")


class NamedBySeed(OneSplit):
    def reset(self, seed=None, options=None):
        return super().reset(seed, options)[0], {"task": seed}


class NoValidation(Sound):
    def draw(self, seed, split):
        return {"train": seed}[split]


class LosingExpert(Sound):
    def expert(self):
        return "right"


class NumericExpert(Sound):
    def expert(self):
        return 3


class NoExpert(Sound):
    expert = None


class PaysIdlers(Sound):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, 1 - reward, *rest


class HugeRewards(Sound):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, 1000 * reward, *rest


class Wordy(Sound):
    def step(self, action):
        return "world " * 5000, *super().step(action)[1:]


class NoSuccessOrExpert(NoSuccess):
    expert = None


class NoTestSplit(Sound):
    def draw(self, seed, split):
        if split == "test":
            raise UserError("no games")
        return super().draw(seed, split)


class Corridor(Sound):
    """Go right twice to win. Left is a step back, and anything else only takes a turn."""

    def reset(self, seed=None, options=None):
        self.place, self.rng, self.said = 0, random.Random(seed), []
        return super().reset(seed, options)

    def draw(self, seed, split):
        return seed

    def step(self, action):
        self.turns, self.place = self.turns + 1, self.place + {"left": -1, "right": 1}.get(action, 0)
        self.said.append(action)
        won = self.place == 2
        return self.page(), float(won), won, self.turns == 6, {"success": won}

    def page(self):
        return f"corridor {self.place}"

    def expert(self):
        return "right"


class Locks(Corridor):
    """Say the words in order. A wrong one undoes the last."""

    WORDS = ("left", "right", "door")

    def step(self, action):
        self.turns += 1
        if action in self.WORDS:
            self.place = self.place + 1 if action == self.WORDS[self.place] else max(0, self.place - 1)
        won = self.place == 3
        return self.page(), float(won), won, self.turns == 8, {"success": won}

    def expert(self):
        return self.WORDS[self.place]


class PlansByTurn(Locks):
    def expert(self):
        return self.WORDS[min(self.turns, 2)]


class AssumesItIsObeyed(Locks):
    def expert(self):
        self.said.append("")
        return self.WORDS[min(len(self.said), 3) - 1]


class RaisesOffItsPath(Locks):
    def expert(self):
        return self.WORDS[self.turns]


class SilentOffItsPath(Locks):
    def expert(self):
        return super().expert() if self.turns == self.place else None


class SharesItsDraws(Corridor):
    def page(self):
        return f"corridor {self.rng.randrange(100)}"

    def expert(self):
        return self.rng.choice(["right"])


class Retells(Corridor):
    def page(self):
        history = "".join(f"You said {action}. " for action in self.said)
        return f"door {self.number}, turn {self.turns}. {history}Now at {self.place}."


class HasAHeader(Corridor):
    """And a list that grows in good play."""

    def page(self):
        return f"door {self.number}. {'choose the door. ' * 5}You hold: {'a red key, ' * self.place}"


class Unwinnable(Sound):
    expert = None

    def step(self, action):
        return "world", 0.0, True, False, {"success": False}


class Coin(Unwinnable):
    """Any reply wins or loses, by its letters."""

    def wins(self, action):
        return sum(map(ord, action)) % 3 > 0

    def step(self, action):
        return "world", float(self.wins(action)), True, False, {"success": self.wins(action)}


class Trivial(Coin):
    def wins(self, action):
        return True


class Fated(Coin):
    def wins(self, action):
        return self.number % 2 == 0
