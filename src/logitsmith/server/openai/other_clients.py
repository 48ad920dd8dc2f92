"""The names that llama.cpp, text-generation-webui, KoboldCpp and Ollama have for our parameters."""

from typing import Annotated, Any

from pydantic import Field

from logitsmith.contracts import Vocabulary
from logitsmith.params import InvalidRequest, SamplingParams
from logitsmith.params.errors import collecting, refusal
from logitsmith.params.sampling import with_valid
from logitsmith.server.openai import sampler_order, token_biases
from logitsmith.server.openai.fields import Strict, alias_of
from logitsmith.server.openai.sampling_fields import SamplingFields

_Temperature = Annotated[float, Field(ge=0, allow_inf_nan=False)]

# For a field, a value that has a meaning of its own in other servers, and our value for that meaning.
_SPECIAL_VALUES: dict[str, tuple[Any, Any]] = {
    "repetition_penalty_range": (0, -1),
    "n_probs": (0, None),
    "grammar": ("", None),
    "grammar_string": ("", None),
    **dict.fromkeys(("stop", "stopping_strings", "banned_strings", "dry_sequence_breakers"), ("", [])),
}

# SillyTavern sends each server the other servers' names too. These would mean something else than the server's own.
_UNREAD_BY = {
    "llamacpp": ("repetition_penalty_range", "truncation_length"),
    "koboldcpp": ("repetition_penalty_range", "truncation_length"),
    "ooba": ("repeat_last_n", "rep_pen_range", "min_length"),
}
_WEBUI_CUTOFF_UNIT = 1e-4

_ORDERS = {
    "samplers": sampler_order.follow_samplers,
    "sampler_priority": sampler_order.follow_sampler_priority,
    "sampler_order": sampler_order.follow_sampler_order,
}


class OtherClients(Strict):
    n_predict: Any = alias_of("max_tokens")
    num_predict: Any = alias_of("max_tokens")
    max_new_tokens: Any = alias_of("max_tokens")
    n_cmpl: Any = alias_of("n")
    n_probs: Any = alias_of("logprobs")
    sampler_seed: Any = alias_of("seed")
    stopping_strings: Any = alias_of("stop")
    banned_strings: Any = alias_of("banned_phrases")
    repeat_penalty: Any = alias_of("repetition_penalty")
    rep_pen: Any = alias_of("repetition_penalty")
    repeat_last_n: Any = alias_of("penalty_last_n")
    rep_pen_range: Any = alias_of("penalty_last_n")
    repetition_penalty_range: Any = alias_of("penalty_last_n")
    typ_p: Any = alias_of("typical_p")
    typical: Any = alias_of("typical_p")
    nsigma: Any = alias_of("top_n_sigma")
    mirostat_mode: Any = alias_of("mirostat")
    reasoning_budget_tokens: Any = alias_of("thinking_token_budget")
    grammar: Any = alias_of("structured_outputs.grammar")
    grammar_string: Any = alias_of("structured_outputs.grammar")
    json_schema: Any = alias_of("structured_outputs.json")

    api_type: str = Field("", description="SillyTavern's name for the server that it has written the request for.")
    do_sample: bool = Field(True, description="False is greedy, whatever the temperature.")
    dynamic_temperature: bool = Field(False, description="Move the temperature from `dynatemp_low` to `dynatemp_high`.")
    dynatemp_low: _Temperature = 1.0
    dynatemp_high: _Temperature = 1.0
    ban_eos_token: bool = Field(False, description="Forbid the EOS tokens.")
    custom_token_bans: Any = Field(None, description="Token ids to forbid, as a list or with commas between them.")
    truncation_length: int = Field(0, ge=0, description="Cut the prompt to this length less `max_tokens`; 0 is off.")
    samplers: Any = Field(None, description="llama.cpp's order of samplers.")
    sampler_priority: Any = Field(None, description="text-generation-webui's order of samplers.")
    sampler_order: Any = Field(None, description="KoboldCpp's order of samplers.")

    def _add_bans(self, fields: SamplingFields, vocabulary: Vocabulary | None, faults: list[InvalidRequest]) -> None:
        with collecting(faults):
            token_biases.read_bias_pairs(fields, vocabulary)
        with collecting(faults):
            if self.custom_token_bans is not None:
                token_biases.ban_tokens(fields, "custom_token_bans", self.custom_token_bans)
        with collecting(faults):
            if self.ban_eos_token:
                token_biases.ban_eos(fields, vocabulary)
        if self.banned_strings and fields.given.get("banned_phrases_ignore_case") is None:
            fields.given["banned_phrases_ignore_case"] = True

    def _with_temperature_and_order(self, params: SamplingParams, faults: list[InvalidRequest]) -> SamplingParams:
        with collecting(faults):
            params = with_valid(params, **self._temperature())
        for name, follow in _ORDERS.items():
            with collecting(faults):
                if (order := getattr(self, name)) not in (None, "", []):
                    params = with_valid(params, **follow(order, params))
        return params if self.do_sample else with_valid(params, temperature=0.0)

    def _temperature(self) -> dict[str, float]:
        if not self.dynamic_temperature:
            return {}
        low, high = self.dynatemp_low, self.dynatemp_high
        if low > high:
            raise refusal("dynatemp_low", low, f"must be at most dynatemp_high ({high})")
        return {"temperature": low / 2 + high / 2, "dynatemp_range": high / 2 - low / 2}


def with_our_values(given: dict[str, Any]) -> dict[str, Any]:
    """A body in which each value means what it does here. A bad value stays as it is, to be refused later."""
    body = _as_read_by(given.get("api_type"), given)
    if body.get("repetition_penalty_range") == 0:  # beside it, the other names' 0 comes from the same slider
        body |= {name: -1 for name in ("repeat_last_n", "rep_pen_range") if body.get(name) == 0}
    if body.get("json_schema") == {} and body.get("grammar") is not None:  # llama.cpp then reads only the grammar
        del body["json_schema"]
    if body.get("logprobs") is False:  # a chat's flag, which clients send with completions too; 0 is a count
        del body["logprobs"]
    if not body.get("dry_multiplier"):  # presets zero all of DRY's sliders to turn it off
        body |= {name: None for name in ("dry_base", "dry_allowed_length") if body.get(name) == 0}
    body |= {name: 0 for name in ("top_n_sigma", "nsigma") if _is_number(body.get(name)) and body[name] < 0}
    return body | {name: ours for name, (special, ours) in _SPECIAL_VALUES.items() if body.get(name) == special}


def _as_read_by(server: Any, given: dict[str, Any]) -> dict[str, Any]:
    """`server` is SillyTavern's `api_type`."""
    unread = _UNREAD_BY.get(server, ()) if isinstance(server, str) else ()
    body = {name: value for name, value in given.items() if name not in unread}
    if server in ("ooba", "koboldcpp") and body.get("dry_penalty_last_n") == 0:
        body["dry_penalty_last_n"] = body.get("repetition_penalty_range") or -1
    if server == "ooba":
        cutoffs = (name for name in ("epsilon_cutoff", "eta_cutoff") if _is_number(body.get(name)))
        body |= {name: body[name] * _WEBUI_CUTOFF_UNIT for name in cutoffs}
    return body


def _is_number(value: Any) -> bool:
    """One that a float can hold."""
    return type(value) in (int, float) and abs(value) < 1e300
