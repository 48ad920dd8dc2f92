"""`Llama`: llama-cpp-python's class, with logitsmith as the sampler of the calls that give `sampling_params`."""

import contextlib
import os
import random
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import llama_cpp
import numpy as np
import torch

from logitsmith.contracts.results import Result
from logitsmith.hosts.common.completion import Completion, check_params, finish_all, within_context
from logitsmith.hosts.llama_cpp import arguments
from logitsmith.hosts.llama_cpp.replies import Replies
from logitsmith.hosts.llama_cpp.vocabulary import vocabulary_options
from logitsmith.params import SamplingParams
from logitsmith.params.errors import refusal
from logitsmith.params.sampling import with_valid
from logitsmith.registry.loading import as_list
from logitsmith.sampler import Sampler, Step
from logitsmith.telemetry import Telemetry
from logitsmith.text.prompts import checked_token_ids


class Llama(llama_cpp.Llama):  # type: ignore[misc]
    """Completions, chats and streams take `sampling_params`. A call without it is llama-cpp-python's own.

    `last_result` is the `Result` of the latest call that gave it, with the token ids and their details.
    """

    def __init__(
        self,
        model_path: str | os.PathLike[str],
        *,
        processors: Iterable[Any] = (),
        telemetry: Telemetry | None = None,
        **options: Any,
    ) -> None:
        super().__init__(os.fspath(model_path), **options)
        if options.get("seed") == 0:  # which the host reads as no seed
            self.set_seed(0)
        self.last_result: Result | None = None
        self._processors = as_list(processors)
        self._our_sampler = Sampler(**vocabulary_options(self), processors=self._processors, telemetry=telemetry)
        self._drawing_for: Completion | None = None  # only while the host's loop runs for it
        self._last_step: Step

    def create_completion(self, *args: Any, sampling_params: SamplingParams | None = None, **named: Any) -> Any:
        if sampling_params is None:
            return super().create_completion(*args, **named)
        given = arguments.given_arguments(super().create_completion, arguments.COMPLETION, *args, **named)
        return self._complete(_checked(sampling_params), **given)

    __call__ = create_completion

    def create_chat_completion(self, *args: Any, sampling_params: SamplingParams | None = None, **named: Any) -> Any:
        if sampling_params is None:
            return super().create_chat_completion(*args, **named)
        given = arguments.given_arguments(super().create_chat_completion, arguments.CHAT, *args, **named)
        params = with_valid(_checked(sampling_params), strip_prefix_space=True)
        arguments.check_chat(params, given)
        return llama_cpp.Llama.create_chat_completion(_ForChatHandler(self, params), **given)

    def sample(self, *args: Any, **named: Any) -> int:
        """The host's loop calls this once for each token that it keeps, also when it verifies drafts."""
        if self._drawing_for is None:
            return int(super().sample(*args, **named))
        pointer = llama_cpp.llama_get_logits_ith(self.ctx, named["idx"] - self.n_tokens)
        logits = torch.from_numpy(np.ctypeslib.as_array(pointer, (1, self._our_sampler.vocabulary.size)))
        self._last_step = self._our_sampler.step(logits, [self._drawing_for])
        return self._last_step.detail(0).token_id

    def __getstate__(self) -> dict[str, Any]:
        """The host pickles a `Llama` as the arguments of its constructor."""
        return {**super().__getstate__(), "processors": self._processors, "telemetry": self._our_sampler.telemetry}

    def _complete(
        self,
        params: SamplingParams,
        prompt: str | list[int],
        *,
        stream: bool = False,
        model: str | None = None,
        max_tokens: int | None = None,
        stop: str | list[str] | None = None,
        stopping_criteria: Any = None,
    ) -> Any:
        self.last_result, prompt_ids = None, self._prompt_ids(prompt)
        params = within_context(self._seeded(arguments.with_limits(params, max_tokens, stop)), self.n_ctx(), prompt_ids)
        self._our_sampler.prepare(params).result()  # so that a stream is refused before it is read
        replies = self._replies(params, prompt_ids, model or self.model_path, stopping_criteria, stream=stream)
        return replies if stream else next(replies)

    def _prompt_ids(self, prompt: str | list[int]) -> list[int]:
        prompt_ids = self.tokenize(prompt.encode(), special=True) if isinstance(prompt, str) else prompt
        if not isinstance(prompt_ids, list | tuple) or not prompt_ids:
            raise refusal("prompt", prompt, "must be text or a list of token ids, and not empty")
        # A chat handler for images has the model read those itself, and leaves -1 in their place.
        text_ids = [token for token in prompt_ids if token != -1] if self.chat_handler else prompt_ids
        checked_token_ids("prompt", text_ids, self._our_sampler.vocabulary.size)
        return list(prompt_ids)

    def _seeded(self, params: SamplingParams) -> SamplingParams:
        """A request with no seed takes one from the host's, so that `seed=` and `set_seed` repeat a run."""
        if params.seed not in (None, -1) or self._seed in (-1, llama_cpp.LLAMA_DEFAULT_SEED):
            return params
        self.set_seed(random.Random(self._seed).getrandbits(31))
        return with_valid(params, seed=self._seed)

    def _replies(
        self, params: SamplingParams, prompt_ids: list[int], model: str, stopping_criteria: Any, *, stream: bool
    ) -> Iterator[dict[str, Any]]:
        """The chunks of a stream, or else the one whole reply."""
        completion = Completion(self._our_sampler, params, prompt_ids)
        self.last_result = Result(prompt_ids, [completion.choice])
        replies = Replies(completion, model, with_logprobs=params.logprobs is not None)
        criteria = {"stopping_criteria": stopping_criteria}
        try:
            self._load_from_cache(prompt_ids)
            tokens = self.generate(prompt_ids, **criteria)
            while not completion.has_ended:
                self._advance(completion, tokens)
                if stream and (chunk := replies.chunk()):
                    context = self._context_bytes()
                    yield chunk
                    if self._context_bytes() != context:  # another call has used the model's one sequence meanwhile
                        tokens = self.generate(prompt_ids + completion.choice.token_ids, **criteria)
        finally:
            finish_all([completion])
        if completion.choice.error:
            raise RuntimeError(f"the completion has failed, and last_result has its start: {completion.choice.error}")
        if self.cache:
            self.cache[prompt_ids + completion.choice.token_ids] = self.save_state()
        yield replies.last_chunk() if stream else replies.whole()

    def _advance(self, completion: Completion, tokens: Generator[int, None, None]) -> None:
        self._drawing_for = completion
        try:
            token = next(tokens, None)
        finally:
            self._drawing_for = None
        if token is None:  # one of the `stopping_criteria` was met
            completion.end("stop")
        else:
            completion.accept(self._last_step, 0)

    def _load_from_cache(self, prompt_ids: list[int]) -> None:
        if not self.cache:
            return
        with contextlib.suppress(KeyError):
            state = self.cache[prompt_ids]
            cached = self.longest_token_prefix(state.input_ids[: state.n_tokens].tolist(), prompt_ids)
            if cached > self.longest_token_prefix(self.input_ids[: self.n_tokens].tolist(), prompt_ids):
                seed = self._seed
                self.load_state(state)
                self.set_seed(seed)  # the state brings back an earlier seed, which would repeat earlier draws

    def _context_bytes(self) -> bytes:
        return bytes(self.input_ids[: self.n_tokens].tobytes())


class _ForChatHandler:
    """A `Llama` whose every completion has these parameters, since a chat handler passes on no new argument."""

    def __init__(self, llama: Llama, params: SamplingParams) -> None:
        vars(self).update(_llama=llama, _params=params)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._llama, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._llama, name, value)

    def create_completion(self, prompt: str | list[int], **named: Any) -> Any:
        given = arguments.from_chat_handler(named)
        return self._llama.create_completion(prompt, sampling_params=self._params, **given)

    __call__ = create_completion


def _checked(params: SamplingParams) -> SamplingParams:
    check_params(params, "llama.cpp")
    if params.n > 1:
        raise refusal("n", params.n, "must be 1 in llama.cpp, whose calls return one choice")
    return params
