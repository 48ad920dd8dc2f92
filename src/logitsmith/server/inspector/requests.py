"""The bodies of the inspector's requests: those of the public routes, and which tokens to explain."""

import dataclasses
from typing import Any

from pydantic import Field

from logitsmith.contracts import Vocabulary
from logitsmith.engine import Request
from logitsmith.params import InvalidRequest, SamplingParams
from logitsmith.params.errors import collecting, refusal
from logitsmith.params.sampling import in_stages
from logitsmith.params.search import Beam
from logitsmith.sampler.observers.explained import Explained
from logitsmith.search import proposal
from logitsmith.server.openai.chat_request import ChatRequest
from logitsmith.server.openai.protocol import Body, CompletionRequest
from logitsmith.text.prompts import checked_token_ids

MAX_CHOICES = 8  # explaining is slow, and the engine does it for only one row in each step


class _Inspected(Body):
    """A search is not explained, since most of its tokens are thrown away. Its outputs come back as `chosen_ids`."""

    chosen_ids: list[Any] = Field([], description="The output starts with these tokens, whatever is drawn.")
    explain_from: int = Field(0, ge=0, description="The chosen tokens before this position are read in one pass.")
    check_only: bool = Field(False, description="Refuse what the public route would refuse, and generate nothing.")

    def set_params(self, given: dict[str, Any], vocabulary: Vocabulary | None, faults: list[InvalidRequest]) -> None:
        super().set_params(given, vocabulary, faults)
        assert vocabulary is not None
        with collecting(faults):
            checked_token_ids("chosen_ids", self.chosen_ids, vocabulary.size)
        if self.chosen_ids and self.params.n > 1:
            faults.append(refusal("n", self.params.n, "must be 1 with chosen_ids"))

    def engine_params(self) -> SamplingParams:
        if self.check_only:
            return self.params
        if (choices := len(self.prompts()) * self.params.n) > MAX_CHOICES:
            raise refusal("n", choices, f"must be at most {MAX_CHOICES} in the inspector")
        if self.params.search and not self.chosen_ids:
            return self.params
        return Explained.of(_without_search(self.params), tuple(self.chosen_ids))

    def output_ids(self) -> list[int] | None:
        return self.chosen_ids[: self.explain_from] or None

    def engine_request(self, request: Request) -> Request:
        if self.check_only:
            return dataclasses.replace(request, max_tokens=0)
        return dataclasses.replace(request, is_slow=isinstance(request.params, Explained))


class InspectedCompletion(_Inspected, CompletionRequest):
    pass


class InspectedChat(_Inspected, ChatRequest):
    pass


def _without_search(params: SamplingParams) -> SamplingParams:
    """The parameters that acted on each of a search's tokens. Beams draw none, so they ignore some."""
    if not params.search:
        return params
    ignored = in_stages("temperature", "truncation") if isinstance(params.search, Beam) else ()
    return proposal(params).replace(search=None, **dict.fromkeys(ignored))
