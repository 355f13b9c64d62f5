"""`serve`: the endpoint that a program trains through, with no trainer behind it."""

import random
import warnings
from collections import defaultdict
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue

from datamodules.chat.transcript import Transcript
from datamodules.grammar.matching import Unenforceable
from datamodules.playing.dialects import Dialect
from datamodules.playing.exchange import Exchange
from datamodules.sampling import Prompt, SamplingSettings
from envs.endpoint.protocol import Refusal, no_room
from envs.endpoint.server import Call, Endpoint
from envs.errors import UserError, printable
from recipe import api
from recipe.build import Setup
from recipe.config.given import Given

REPLIES_REMEMBERED = 2048

Job = tuple[Call, Exchange, Prompt]


def serve(run: str, port: int = 8000, *, given: Given) -> None:
    """
    Args:
        run: A run folder, or one of its checkpoints.
        port: On 127.0.0.1; 0 takes any that is free.
    """
    nothing_to_play = Given.of(dict.fromkeys(("data.env", "data.val_env", "trainer.callbacks")))
    with (
        api.opened("serve", run, nothing_to_play | given) as setup,
        closing(Endpoint(port, Path(run).expanduser().resolve().name)) as endpoint,
    ):
        calls: SimpleQueue[Call] = SimpleQueue()
        url = endpoint.open(calls.put)  # a call that comes early waits for the weights
        setup.load_weights()
        server = Server(setup)
        print(printable(f"Serving {run} at {url}"), flush=True)
        with setup.agent.sampler.session():
            while True:
                waiting = [calls.get()]
                more = min(calls.qsize(), setup.data.options.episodes_in_play - 1)
                server.answer(waiting + [calls.get() for _ in range(more)])


class Server:
    def __init__(self, setup: Setup) -> None:
        self._setup, self._rules = setup, setup.rules
        self._transcript = Transcript(REPLIES_REMEMBERED)
        self._warned: set[str] = set()

    def answer(self, calls: list[Call]) -> None:
        """Those of one temperature and one limit share a batch."""
        batches: dict[SamplingSettings, list[Job]] = defaultdict(list)
        for call in calls:
            try:
                exchange = Exchange(self._transcript, Dialect(self._rules), call.request)
                prompt = exchange.prompt(_seed(call))
            except UserError as error:
                call.answer.set_result(Refusal(str(error), param="messages"))
                continue
            if self._rules.leaves_room(prompt.context_ids):
                batches[self._settings(exchange)].append((call, exchange, prompt))
            else:
                call.answer.set_result(no_room(self._rules.no_room(prompt.context_ids)))
        for settings, batch in batches.items():
            self._sample(batch, settings)

    def _sample(self, batch: list[Job], settings: SamplingSettings) -> None:
        try:
            samples = self._setup.agent.sampler.sample([prompt for *_, prompt in batch], settings)
            for (*_, prompt), sample in zip(batch, samples, strict=True):
                if prompt.constraint:
                    sample.require_masks()
        except Unenforceable as error:
            if len(batch) == 1:
                batch[0][0].answer.set_result(Refusal(str(error)))
            else:  # one request's schema must not cost the others their replies
                for job in batch:
                    self._sample([job], settings)
            return
        for (call, exchange, _), sample in zip(batch, samples, strict=True):
            call.answer.set_result(exchange.answer(sample)[1])

    def _settings(self, exchange: Exchange) -> SamplingSettings:
        """A request's own limit holds, as far as the context has room."""
        usual = self._setup.data.playground.sampling_settings(self._temperature(exchange))
        room = self._rules.max_context_tokens - len(exchange.context_ids)
        return replace(usual, max_tokens=min(exchange.observation.max_tokens or usual.max_tokens, room))

    def _temperature(self, exchange: Exchange) -> float:
        """A request may lower validation's but not raise it, so a trained program gets what was measured."""
        usual, settings = self._setup.data.options.temperature_in("val"), exchange.observation.settings
        asked = settings.get("temperature", usual)
        overridden = exchange.overridden - {"seed"} - ({"temperature"} if asked <= usual else set())
        if new := sorted(overridden - self._warned):
            self._warned |= overridden
            warnings.warn(
                f"A request's {', '.join(new)} is overridden, as in training. The temperature is at most "
                f"data.val_temperature={usual:g}.",
                stacklevel=1,
            )
        return min(asked, usual) if asked >= 1e-3 else 0.0


def _seed(call: Call) -> int:
    seed = call.request.settings.get("seed")
    return seed % 2**31 if isinstance(seed, int) else random.SystemRandom().getrandbits(31)
