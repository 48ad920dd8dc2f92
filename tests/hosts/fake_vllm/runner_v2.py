"""The V2 runner: each request has a slot, its tokens lie in a table, and a plug-in is never told that it has left."""

import copy
from types import SimpleNamespace

import numpy as np
import torch

from tests.hosts.fake_vllm import stages
from tests.hosts.fake_vllm.api import MAX_MODEL_LEN, MAX_NUM_SEQS, SamplerOutput, SamplingParams
from tests.hosts.parts import VOCAB

SLOTS = MAX_NUM_SEQS + 1  # so that a request does not always find the slot that it left
_SHOWN_IN_CTX = ("idx_mapping", "idx_mapping_np", "expanded_idx_mapping", "expanded_local_pos", "input_ids", "pos")


class Sampler:
    __module__ = "vllm.v1.worker.gpu.sample.sampler"

    def __init__(self, logprobs_mode, req_states, plug_ins):
        self.logprobs_mode, self.req_states, self.logits_processors = logprobs_mode, req_states, plug_ins
        self._params = [SamplingParams()] * SLOTS
        self._is_processed = np.ones(SLOTS, bool)  # so that warm-up rows reach the plug-ins

    def add_request(self, req_idx, sampling_params):
        answers = [plug_in.add_request(req_idx, sampling_params) for plug_in in self.logits_processors]
        self._params[req_idx], self._is_processed[req_idx] = sampling_params, any(answers)

    def get_logprobs_dims(self, idx_mapping_np):
        asked = [self._params[slot] for slot in idx_mapping_np if stages.wants_logprobs(self._params[slot])]
        return (max(map(stages.listed_count, asked)), 0) if asked else None

    def __call__(self, logits, input_batch):
        dims = self.get_logprobs_dims(input_batch.idx_mapping_np)
        tokens, shaped = self.sample(logits, input_batch)
        scored = shaped if self.logprobs_mode == "processed_logprobs" else logits
        return SamplerOutput(tokens[:, None], dims and stages.score(scored, tokens, input_batch.rows))

    def sample(self, logits, input_batch):
        logits = logits.clone()
        stages.mask_and_bias(logits, input_batch.rows)
        stages.penalise(logits, input_batch.rows)
        if self._is_processed[input_batch.idx_mapping_np].any():
            ctx = SimpleNamespace(**{name: getattr(input_batch, name) for name in _SHOWN_IN_CTX})
            ctx.seq_lens_upper_bound_np = input_batch.seq_lens_cpu_upper_bound.numpy()
            for plug_in in self.logits_processors:
                logits = plug_in.apply(logits, ctx)
        return stages.draw(logits, input_batch.rows)


def _buffer(*shape):
    tensor = torch.zeros(shape, dtype=torch.int32)
    return SimpleNamespace(gpu=tensor, np=tensor.numpy())


def _input_batch(req_ids, slots, histories, rows, device):
    """`histories` has, for each request, the tokens behind each of its rows: one row, and one more for each draft."""
    columns = [
        (slot, offset, len(tokens) - 1, tokens[-1])
        for slot, each in zip(slots, histories, strict=True)
        for offset, tokens in enumerate(each)
    ]
    expanded, offsets, positions, inputs = torch.tensor(columns, device=device).unbind(1)
    return SimpleNamespace(
        req_ids=req_ids,
        idx_mapping=torch.tensor(slots, device=device),
        idx_mapping_np=np.array(slots),
        expanded_idx_mapping=expanded,
        expanded_local_pos=offsets,
        pos=positions,
        input_ids=inputs.int(),
        seq_lens_cpu_upper_bound=torch.tensor([len(each[-1]) for each in histories]),
        rows=rows,
    )


class Runner:
    def __init__(self, vllm_config, plug_in_classes):
        self.device = vllm_config.device_config.device
        self._drafts = getattr(vllm_config.speculative_config, "num_speculative_tokens", 0)
        self._free, self._steps = list(range(SLOTS)), 0
        self.accepted_drafts = self.rejected_drafts = 0
        shown = {"device": self.device, "max_num_reqs": SLOTS, "vocab_size": VOCAB}
        shown |= {name: _buffer(SLOTS) for name in ("prompt_len", "prefill_len", "total_len")}
        shown["all_token_ids"] = SimpleNamespace(gpu=_buffer(SLOTS, MAX_MODEL_LEN).gpu.to(self.device))
        self.req_states = SimpleNamespace(**shown, req_id_to_index={}, index_to_req_id={})  # no plug-in sees the ids
        plug_ins = [each(vllm_config, SimpleNamespace(**shown)) for each in plug_in_classes]
        self.sampler = Sampler(vllm_config.model_config.logprobs_mode, self.req_states, plug_ins)

    def warm_up(self):
        rows = [stages.Row(SamplingParams(), [0], [])] * 2
        batch = _input_batch(["warm-0", "warm-1"], [0, 1], [[[0]]] * 2, rows, self.device)
        self.sampler(stages.logits_after([[0]] * 2).to(self.device), batch)

    def execute_model(self, step):
        states = self.req_states
        for request_id in sorted((step.finished_req_ids | step.preempted_req_ids) & states.req_id_to_index.keys()):
            self._free.insert(0, states.req_id_to_index.pop(request_id))
            del states.index_to_req_id[self._free[0]]
        if new := [request for request in step.ends if request.id not in states.req_id_to_index]:
            self._admit(new)
        self._steps += 1
        if step.ends:
            self._sample(list(step.ends)[:: -1 if self._steps % 2 else 1], step.ends)

    def _admit(self, requests):
        """A preempted request comes back as a new one. Until the staged writes, its slot holds another's tokens."""
        states = self.req_states
        for request in requests:
            slot = states.req_id_to_index[request.id] = self._free.pop()
            states.index_to_req_id[slot] = request.id
            states.prompt_len.np[slot], states.prefill_len.np[slot] = len(request.prompt), len(request.all_ids)
            self.sampler.add_request(slot, copy.deepcopy(request.params))
        for request in requests:
            self._write_tokens(request)
        for plug_in in self.sampler.logits_processors:
            plug_in.apply_staged_writes()

    def _write_tokens(self, request):
        slot, length = self.req_states.req_id_to_index[request.id], len(request.all_ids)
        self.req_states.all_token_ids.gpu[slot, :length] = torch.tensor(request.all_ids)
        self.req_states.total_len.gpu[slot] = length

    def _draft(self, request):
        """The model's greedy tokens, so that a request's own parameters refuse some. A prefill has none."""
        drafts, is_decoding = [], request.token_ids and request.computed == len(request.all_ids) - 1
        for _ in range(self._drafts if is_decoding else 0):
            drafts.append(int(stages.logits_after([request.all_ids + drafts]).argmax()))
        return drafts

    def _sample(self, requests, ends):
        histories, rows, drafts = [], [], list(map(self._draft, requests))
        for request, own in zip(requests, drafts, strict=True):
            prefixes = [own[:count] for count in range(len(own) + 1)]
            histories.append([request.all_ids[: ends[request]] + prefix for prefix in prefixes])
            rows += map(request.row, prefixes)
        ids = [request.id for request in requests]
        slots = [self.req_states.req_id_to_index[each] for each in ids]
        logits = stages.logits_after(tokens for each in histories for tokens in each).to(self.device)
        sampled, row = self.sampler(logits, _input_batch(ids, slots, histories, rows, self.device)), 0
        for request, own in zip(requests, drafts, strict=True):
            if ends[request] == len(request.all_ids):  # or else it is part-way through its prefill
                self._verify(request, own, sampled, row)
            row += len(own) + 1

    def _verify(self, request, drafts, sampled, row):
        """Keep tokens up to the first that differs from its draft."""
        request.take(sampled, row)
        for next_row, draft in enumerate(drafts, start=row + 1):
            if request.token_ids[-1] != draft:
                self.rejected_drafts += 1
                break
            self.accepted_drafts += 1
            request.take(sampled, next_row)
        self._write_tokens(request)
