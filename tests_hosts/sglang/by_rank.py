"""Processors that break the rule that every rank must do the same."""

import torch.distributed

from logitsmith import Processor


class FailsOnOneRank(Processor):
    name = "fails_on_one_rank"

    def edit(self, history, edits):
        if torch.distributed.get_rank() == 1 and len(history.output_ids) == 2:
            raise RuntimeError("only here")


class DiffersByRank(Processor):
    name = "differs_by_rank"

    def edit(self, history, edits):
        edits.force(torch.distributed.get_rank())
