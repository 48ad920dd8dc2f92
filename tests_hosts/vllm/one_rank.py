"""Processors that act differently on one tensor-parallel rank."""

import pydantic
from vllm.distributed import parallel_state

from logitsmith import Processor


def _rank():
    """None in the front end."""
    return parallel_state.get_tp_group().rank_in_group if parallel_state.model_parallel_is_initialized() else None


class FailOnRank(Processor):
    name = "fail_on_rank"

    class Config(pydantic.BaseModel):
        rank: int
        position: int | None  # None fails in `prepare`

    @classmethod
    def prepare(cls, config, vocabulary):
        if config.position is None and _rank() == config.rank:
            raise TimeoutError("as if this rank were slow")

    def edit(self, history, edits):
        if len(history.output_ids) == self.config.position and _rank() == self.config.rank:
            raise MemoryError("as if this rank were full")


class SayRank(Processor):
    """Makes the first token one from the rank's own half of the embeddings, so that the model reads each rank's."""

    name = "say_rank"

    def edit(self, history, edits):
        if not history.output_ids:
            edits.force(250 * _rank())


NAMES = [f"{__name__}:{each.__name__}" for each in (FailOnRank, SayRank)]
