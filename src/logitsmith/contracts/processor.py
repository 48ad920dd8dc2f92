"""The base classes of processors."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, cast

import pydantic

from logitsmith.contracts.drawn_token import DrawnToken
from logitsmith.contracts.edits import Edits
from logitsmith.contracts.history import History
from logitsmith.contracts.vocabulary import Vocabulary
from logitsmith.params.errors import without_values

if TYPE_CHECKING:
    import torch

    from logitsmith.kernels.survivors import Index

NOTE = "_note"  # the attribute in which a processor's note waits for the sampler


class _NoFields(pydantic.BaseModel):
    pass


class Processor:
    """Changes the next-token logits of one sequence. It knows nothing of batches.

    Set `name`, declare a `Config`, and write `edit`. State must be a function of the config, the prompt and the
    accepted tokens, since the sampler may discard an instance at any time and replay the tokens into a new one.
    What the tokens cannot tell, such as how likely each was, `observe_token` keeps as a record.
    """

    name: ClassVar[str]
    Config: ClassVar[type[pydantic.BaseModel]] = _NoFields  # what a request may set
    Settings: ClassVar[type[pydantic.BaseModel]] = _NoFields  # what only the operator may set, through `configure`
    settings: ClassVar[Any] = _NoFields()  # None until `configure` has been given the settings that have no default
    always: ClassVar[bool] = False  # whether it runs for every request, asked for or not
    observed_top: int = 0  # how many of the likeliest tokens `observe_token` is shown; `__init__` may set it
    observes_raw: ClassVar[bool] = True  # False saves time, if `observe_token` needs nothing of the raw logits

    # These are set before `__init__`, which takes no argument and may raise ValueError to refuse the request.
    config: Any
    prepared: Any
    vocabulary: Vocabulary
    prompt_ids: Sequence[int]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "Settings" in vars(cls) and "settings" not in vars(cls):
            try:
                cls.settings = cls.Settings()
            except pydantic.ValidationError:
                cls.settings = None

    @classmethod
    def configure(cls, /, *, always: bool | None = None, **settings: Any) -> type[Self]:
        """This processor with an operator's `Settings`, ready to register. `always` runs it for every request."""
        earlier = {name: getattr(cls.settings, name) for name in getattr(cls.settings, "model_fields_set", ())}
        fields = {name: getattr(cls, name) for name in ("__doc__", "__module__", "__qualname__")}
        fields |= {"settings": _checked(cls, earlier | settings), "always": cls.always if always is None else always}
        return cast("type[Self]", type(cls.__name__, (cls,), fields))

    @classmethod
    def prepare(cls, config: Any, vocabulary: Vocabulary) -> Any:
        """Do slow work off the step loop. Sequences with equal configs share the result, as `self.prepared`."""
        return None

    def edit(self, history: History, edits: Edits) -> None:
        """Ask for changes to the next token's logits. It may run any number of times, so it must change no state."""

    def observe_token(self, history: History, token: DrawnToken) -> None:
        """Look at the token just drawn, with the history that `edit` saw: `token.keep` a record, or `token.stop`.

        The token may yet be thrown away, so this too must change no state.
        """

    def accept(self, token_id: int) -> None:
        """Take in one output token, to keep state up to date. The token may be a draft."""

    def rollback(self, count: int) -> None:
        """Undo the last `count` calls of `accept`. Without this the sampler replays the output into a new instance."""

    def note(self, value: Any) -> None:
        """Attach JSON data to the token being sampled or accepted. A later note on that token replaces it."""
        self._note = json.dumps(value, allow_nan=False)


class _Owner(NamedTuple):
    processor: Any
    history: History


class DenseRow(_Owner):
    """The owner of one row of a dense processor's logits. It unpacks as `processor, history`."""

    _read_raw_logits: Callable[[], torch.Tensor]
    _find_survivors: Callable[[], Index]

    @property
    def raw_logits(self) -> torch.Tensor:
        """A float32 [vocab] copy of the model's own logits. Read it during `apply`."""
        return self._read_raw_logits()


def dense_row(
    processor: Processor,
    history: History,
    read_raw_logits: Callable[[], torch.Tensor],
    find_survivors: Callable[[], Index],
) -> DenseRow:
    row = DenseRow(processor, history)
    vars(row).update(_read_raw_logits=read_raw_logits, _find_survivors=find_survivors)
    return row


def survivors_of(row: DenseRow) -> Index:
    """An index that covers every token that is not masked, for built-ins that run after the truncation."""
    return row._find_survivors()  # noqa: SLF001


class DenseProcessor(Processor):
    """A processor that reads the logits. Only its own requests' rows leave the fast path."""

    # A promise that `apply` never changes which token is the largest. It then runs after the temperature and min_p,
    # and greedy rows skip it.
    argmax_invariant: ClassVar[bool] = False
    # Run last of all, on the logits that would be drawn from: after the temperature and every truncation.
    after_truncation: ClassVar[bool] = False

    @classmethod
    def apply(cls, logits: torch.Tensor, rows: Sequence[DenseRow]) -> torch.Tensor | None:
        """Change float32 [len(rows), vocab] `logits` in place, or return new ones. It must change no state.

        Masked tokens are minus infinity, and stay so whatever is written there.
        """
        raise NotImplementedError


def take_note(processor: Processor) -> str | None:
    """Remove and return the JSON that `note` last stored. Not a method, as a subclass may use any name itself."""
    note: str | None = processor.__dict__.pop(NOTE, None)
    return note


def overrides(processor: type[Processor], method: str) -> bool:
    """Whether the class has its own version of an optional method."""
    found, default = getattr(processor, method), getattr(Processor, method)
    return getattr(found, "__func__", found) is not getattr(default, "__func__", default)  # a classmethod is bound anew


def _checked(processor: type[Processor], settings: dict[str, Any]) -> pydantic.BaseModel:
    try:
        return processor.Settings.model_validate(settings, extra="forbid", by_name=True)
    except pydantic.ValidationError as error:
        problems = without_values(error, processor.Settings)
    # Raised out here and without the values, which may be secret: pydantic's own error quotes them.
    raise ValueError(f"bad settings for the processor {processor.__name__} ({problems})")
