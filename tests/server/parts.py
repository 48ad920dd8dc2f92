"""Processors that let a test steer a server in another process."""

import os
import time
from pathlib import Path
from typing import Literal

import pydantic
import torch

from logitsmith import Processor
from logitsmith.engine.model.loading import Model
from logitsmith.params.errors import Overloaded
from logitsmith.params.turns import give_way


class Slow(Processor):
    """Slows every step until the file exists, so that a request stays in the engine for as long as a test needs."""

    name = "slow"

    class Config(pydantic.BaseModel):
        until: str

    def edit(self, history, edits):
        for _ in range(50 * bool(history.output_ids)):
            if not os.path.exists(self.config.until):
                time.sleep(0.005)


class Gate(Processor):
    """Its preparation lasts until the file exists."""

    name = "gate"

    class Config(pydantic.BaseModel):
        until: str

    @classmethod
    def prepare(cls, config, vocabulary):
        while not Path(config.until).exists():
            time.sleep(0.005)

    def edit(self, history, edits):
        self.note(len(history.output_ids))


class Break(Processor):
    """Makes the model's next passes raise, as a device does when it is out of memory or lost."""

    name = "break"

    class Config(pydantic.BaseModel):
        passes: int

    def edit(self, history, edits):
        sound, left = Model.logits, [self.config.passes]

        def broken(*arguments):
            left[0] -= 1
            if not left[0]:
                Model.logits = sound
            raise torch.OutOfMemoryError("planted")

        Model.logits = broken


class Busy(Processor):
    """Its preparation is refused for the load of others."""

    name = "busy"

    @classmethod
    def prepare(cls, config, vocabulary):
        raise Overloaded("too much is being prepared", "processors")

    def edit(self, history, edits):
        pass


class Refusing(Processor):
    """Its preparation adds a character to the file, and fails."""

    name = "refusing"

    class Config(pydantic.BaseModel):
        log: str

    @classmethod
    def prepare(cls, config, vocabulary):
        with open(config.log, "a") as log:
            log.write("x")
        raise ValueError("planted")

    def edit(self, history, edits):
        pass


class Endless(Processor):
    """Its preparation, or the check of its config, makes the file `began` and gives way until it is ended."""

    name = "endless"

    class Config(pydantic.BaseModel):
        folder: str
        in_check: bool = False

        @pydantic.model_validator(mode="after")
        def check(self):
            return _until_ended(self.folder) if self.in_check else self

    @classmethod
    def prepare(cls, config, vocabulary):
        _until_ended(config.folder)

    def edit(self, history, edits):
        pass


def _until_ended(folder):
    Path(folder, "began").touch()
    try:
        while True:
            give_way()
    finally:
        Path(folder, "ended").touch()


class Tree(pydantic.BaseModel):
    depth: int = 0
    child: "Tree | None" = None


class Echo(Processor):
    """Notes its <b>config</b>."""

    name = "echo"

    class Settings(pydantic.BaseModel):
        password: str = "operator's own"

    class Config(pydantic.BaseModel):
        token: int = pydantic.Field(ge=0)
        mode: Literal["up", "down"] = "up"
        loud: bool = True
        words: list[str] = []
        limit: float = float("inf")
        tree: Tree | None = None

    def edit(self, history, edits):
        edits.bias({self.config.token: 50.0})
        self.note(self.config.model_dump(exclude_unset=True))


class Opaque(Processor):
    name = "opaque"
    always = True

    class Config(pydantic.BaseModel, arbitrary_types_allowed=True):
        ratio: float = 1
        source: Processor | None = None  # JSON Schema cannot describe this
