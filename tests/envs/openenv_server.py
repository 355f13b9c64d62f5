"""Real OpenEnv servers, each under a path of its own. Run with the descriptor of a listening socket."""

import random
import socket
import sys
import time
from typing import Literal

import uvicorn
from fastapi import FastAPI
from fastmcp import FastMCP
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation
from pydantic import Field, field_validator


class Move(Action):
    door: str = Field(max_length=50)


class Sign(Observation):
    sign: str
    doors_left: int = 0


class Doors(Environment):
    """Walk through the three doors that the signs name. `/WORD` makes it misbehave."""

    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, seed=None, episode_id=None, doors=3):
        self.doors = random.Random(seed).choices(["left", "right"], k=doors)
        return self.sign()

    def step(self, action, timeout_s=None):
        if action.door == "/raise":
            raise RuntimeError("the hinge broke")
        if action.door == "/bad":
            return Sign(sign=None)
        if action.door == "/long":
            return Sign(sign="x" * 2**21)
        if action.door.startswith("/end"):
            return Sign(sign="", done=True, reward=float("nan") if "nan" in action.door else None)
        if action.door == "/sleep":
            time.sleep(2)
        if action.door != self.doors[0]:
            return self.sign(reward=-0.1)
        self.doors.pop(0)
        return self.sign() if self.doors else Sign(sign="", done=True, reward=True)

    def sign(self, reward=None):
        return Sign(sign=f"sign says {self.doors[0]}", doors_left=len(self.doors), reward=reward)


class Letter(Action):
    kind: Literal["letter"] = "letter"
    text: str
    to: str
    note: str | None = None

    @field_validator("text")
    @classmethod
    def is_not_blank(cls, text):
        if not text:
            raise ValueError("blank")
        return text


class Receipt(Observation):
    text: str
    error: str | None = None
    words: list[str] = Field(default_factory=list)
    success: bool = False


class Post(Environment):
    state = State()

    def reset(self, seed=None):
        return Receipt(text="write")

    def step(self, action):
        return Receipt(
            text=f"sent to {action.to}", words=action.text.split(), success=True, done=True, reward=0
        )


class Riddle(Observation):
    question: str


class Shop(MCPEnvironment):
    """Each step costs 0.25, and `answer` ends the episode."""

    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def __init__(self):
        server = FastMCP("shop")

        @server.tool
        def price(name: str) -> dict:
            """Find a price."""
            return {"price": {"pear": self.cost}[name]}

        @server.tool
        def answer(price: int) -> str:
            """Give the answer."""
            self.answer = price
            return "Noted."

        super().__init__(server)

    def reset(self, seed=None, episode_id=None, opening="field"):
        self.cost, self.answer, text = seed % 9, None, "What does a pear cost?"
        metadata = {"metadata": {"question": text, "answer": str(self.cost)}, "none": {}}
        return Riddle(question=text) if opening == "field" else Observation(metadata=metadata[opening])

    async def step_async(self, action, timeout_s=None):
        if getattr(action, "arguments", {}).get("name") == "/raise":
            raise RuntimeError("the till broke")
        observation = await super().step_async(action)
        observation.done, observation.reward = self.answer is not None, (self.answer == self.cost) * 2 - 0.25
        return observation

    def _step_impl(self, action, timeout_s=None):
        raise TypeError(action)


class OwnCall(CallToolAction):
    pass


def broken():
    raise RuntimeError("no licence")


if __name__ == "__main__":
    app = FastAPI()
    app.mount("/doors", create_fastapi_app(Doors, Move, Sign, max_concurrent_envs=16))
    app.mount("/single", create_fastapi_app(Doors, Move, Sign))
    app.mount("/post", create_fastapi_app(Post, Letter, Receipt))
    for path, action in {"/shop": CallToolAction, "/bare": Action, "/own": OwnCall}.items():
        app.mount(path, create_fastapi_app(Shop, action, CallToolObservation, max_concurrent_envs=16))
    app.mount("/broken", create_fastapi_app(broken, Move, Sign))
    uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([socket.socket(fileno=int(sys.argv[1]))])
