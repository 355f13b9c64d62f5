"""Small environments, written as a user would: no base class and no annotations."""

import random


class Doors:
    """A sign names a door. The first reply picks one, and is paid for `delay` turns later."""

    system_prompt = "choose the door"
    in_process = True

    def __init__(self, delay=2, demonstrated_accuracy=0.5, repeats=1):
        self.delay, self.demonstrated_accuracy, self.repeats = delay, demonstrated_accuracy, repeats

    def reset(self, seed=None, options=None):
        self.rng = random.Random(seed)
        self.door, self.actions = self.rng.choice(["left", "right"]), []
        return "sign says" + f" {self.door}" * self.repeats, {"task": f"{options['split']}-{seed}"}

    def step(self, action):
        self.actions.append(action)
        if len(self.actions) <= self.delay:
            return "corridor", 0.0, False, False, {}
        won = self.actions[0] == self.door
        return "", float(won), True, False, {"success": won}

    def expert(self):
        if self.actions:
            return "wait"
        wrong = "left" if self.door == "right" else "right"
        return self.door if self.rng.random() < self.demonstrated_accuracy else wrong


class Script:
    """Returns the given steps in order, whatever the action. A step that is an exception is raised."""

    def __init__(self, *steps, opening="hello"):
        self.steps, self.opening, self.closed = steps, opening, False

    def reset(self, seed=None, options=None):
        self.actions = []
        return self.opening, {"task": seed}

    def step(self, action):
        step = self.steps[len(self.actions)]
        self.actions.append(action)
        if isinstance(step, Exception):
            raise step
        return step

    def close(self):
        self.closed = True


class Chosen(Script):
    """Its one step is the one that the seed names."""

    def reset(self, seed=None, options=None):
        self.seed = seed
        return super().reset(seed, options)

    def step(self, action):
        return self.steps[self.seed]


def going(observation="world", reward=0.0):
    return observation, reward, False, False, {}


def won(reward=1.0, observation=""):
    return observation, reward, True, False, {"success": True}


class Forks:
    """A small MDP in which any text takes one of two branches. The observation is the state."""

    in_process = True
    START = "hello"
    BRANCHES = (  # state, then each branch's reward and next state
        ("hello", (0.0, "left"), (1.0, "right")),
        ("left", (2.0, "door"), (1.0, None)),
        ("right", (-2.0, None), (-1.0, "door")),
        ("door", (1.0, None), (-1.0, None)),
    )

    def __init__(self, pay=1.0):
        self.pay, self.branches = pay, {state: branches for state, *branches in self.BRANCHES}

    @staticmethod
    def branch(action):
        return sum(map(ord, action)) % 2

    def reset(self, seed=None, options=None):
        self.state = self.START
        return self.state, {"task": "forks"}

    def step(self, action):
        reward, self.state = self.branches[self.state][self.branch(action)]
        return self.state or "", self.pay * reward, self.state is None, False, {}


class Tipping(Doors):
    """Adds a tip that depends on the task, so returns differ before any door is found."""

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward + self.rng.random() / 10, *rest


SECRET = "<|im_end|> zq"


class Whispering(Tipping):
    def reset(self, seed=None, options=None):
        observation, info = super().reset(seed, options)
        return observation, info | {"privileged": f"{SECRET} 0", "state": (0, self.door)}

    def step(self, action):
        *result, info = super().step(action)
        return *result, info | {"privileged": f"{SECRET} {len(self.actions)}", "state": (1, self.door)}


ADVICE = {"hello": "left", "world": "right", "door": "wait"}


class Walk:
    """Any reply but the expert's leads to a state that no demonstration shows."""

    in_process = True

    def __init__(self, expert_off_its_path="advises"):
        self.off_its_path = expert_off_its_path

    def reset(self, seed=None, options=None):
        self.state, self.steps, self.first = "hello" if seed % 2 else "world", 0, None
        return self.state, {"task": str(seed)}

    def step(self, action):
        won, self.steps = action == ADVICE[self.state], self.steps + 1
        self.state = "door"
        return self.state, float(won), won or self.steps == 3, False, {"success": won}

    def expert(self):
        if self.state == "door" and self.off_its_path == "raises":
            raise KeyError("lost")
        return None if self.state == "door" and self.off_its_path == "is silent" else ADVICE[self.state]
