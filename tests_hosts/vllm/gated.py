"""A processor for a server in another process, whose `prepare` a test controls through files."""

import time
from pathlib import Path

import pydantic

from logitsmith import Processor


class Gated(Processor):
    """Makes the file `began`, and fails once the test has made the file `go`."""

    name = "gated"

    class Config(pydantic.BaseModel):
        folder: str

    @classmethod
    def prepare(cls, config, vocabulary):
        (Path(config.folder) / "began").touch()
        while not (Path(config.folder) / "go").exists():
            time.sleep(0.01)
        raise ValueError("as asked")
