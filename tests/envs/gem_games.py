"""Small GEM environments, registered on import as a user's would be."""

import random

import gem
import numpy as np


class Dice(gem.Env):
    """Repeat ten throws, for 0.1 each. It draws from both global generators, and does not seed them."""

    def __init__(self):
        self.sides = random.randint(6, 1000)

    def reset(self, seed=None):
        self.throws = 0
        return "rules\n", self.throw()

    def step(self, action):
        right = action == self.expert()
        return "next", 0.1 * right, self.throws == 10, False, self.throw()

    def throw(self):
        self.throws += 1
        self.shown = f"{random.randrange(self.sides)} {np.random.randint(self.sides)}"
        return {"prefix": "dice", "suffix": self.shown}

    def expert(self):
        return self.shown


class Musing(Dice):
    def step(self, action):
        return "next", 0.0, False, False, self.throw()

    def expert(self):
        return str(random.random())


class Picture(Dice):
    def reset(self, seed=None):
        return {"problem": "", "images": []}, {}


gem.register("test:Dice", Dice)
gem.register("test:Musing", Musing)
gem.register("test:Picture", Picture)
