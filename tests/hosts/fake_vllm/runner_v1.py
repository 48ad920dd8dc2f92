"""The V1 runner: requests lie in rows that move, and a plug-in follows them through `BatchUpdate`s."""

from types import SimpleNamespace

import numpy as np

from tests.hosts.fake_vllm import stages
from tests.hosts.fake_vllm.api import BatchUpdate, MoveDirectionality, SamplerOutput, SamplingParams


class Sampler:
    __module__ = "vllm.v1.sample.sampler"

    def __init__(self, logprobs_mode):
        self.logprobs_mode = logprobs_mode

    def forward(self, logits, sampling_metadata):
        raw, rows = logits.clone(), sampling_metadata.rows
        stages.mask_and_bias(logits, rows)
        for plug_in in sampling_metadata.plug_ins:
            assert not plug_in.is_argmax_invariant(), "it would run after the temperature, and not in a greedy batch"
            logits = plug_in.apply(logits)
        stages.penalise(logits, rows)
        tokens, shaped = self.sample(logits, sampling_metadata)
        scored = shaped if self.logprobs_mode == "processed_logprobs" else raw
        return SamplerOutput(tokens[:, None], stages.score(scored, tokens, rows))

    def sample(self, logits, sampling_metadata):
        return stages.draw(logits, sampling_metadata.rows)


class Runner:
    def __init__(self, vllm_config, plug_in_classes):
        self.device = vllm_config.device_config.device
        self._is_async = vllm_config.scheduler_config.async_scheduling
        self._plug_ins = [each(vllm_config, self.device, False) for each in plug_in_classes]
        self._steps = 0
        self.requests = {}
        self.sampler = Sampler(vllm_config.model_config.logprobs_mode)
        self.discard_request_mask = SimpleNamespace(np=None)
        logitsprocs = SimpleNamespace(all=self._plug_ins)
        self.input_batch = SimpleNamespace(req_ids=[], generators={}, sampling_metadata=None, logitsprocs=logitsprocs)

    def warm_up(self):
        rows = [stages.Row(SamplingParams(), [0], [])] * 2
        self.sampler.forward(stages.logits_after([[0]] * 2).to(self.device), SimpleNamespace(rows=rows, plug_ins=[]))

    def execute_model(self, step):
        scheduled = {request.id: request for request in step.ends}
        for request_id in step.finished_req_ids:
            del self.requests[request_id]
        update = self._rearrange(scheduled)
        for plug_in in self._plug_ins:
            plug_in.update_state(update)
        if scheduled:
            self._sample([scheduled[request_id] for request_id in self.input_batch.req_ids], step.ends)

    def _rearrange(self, scheduled):
        """Fill the vacated rows, close the gaps, and now and then swap two rows. Only a row left empty is `removed`."""
        ids, added, moved = self.input_batch.req_ids, [], []
        vacated = [row for row, request_id in enumerate(ids) if request_id not in scheduled]
        for request in [request for request in scheduled.values() if request.id not in ids]:
            row = vacated.pop(0) if vacated else len(ids)
            ids[row : row + 1] = [request.id]
            added.append((row, *self._admit(request)))
        while vacated and vacated[0] < len(scheduled):
            last = max(row for row in range(len(ids)) if row not in vacated)
            moved.append((last, vacated[0], MoveDirectionality.UNIDIRECTIONAL))
            ids[vacated.pop(0)] = ids[last]
            del ids[last:]
        del ids[len(scheduled) :]
        self._steps += 1
        if len(ids) > 1 and self._steps % 3 == 0:
            ids[0], ids[-1] = ids[-1], ids[0]
            moved.append((0, len(ids) - 1, MoveDirectionality.SWAP))
        if vacated or added or moved:
            return BatchUpdate(batch_size=len(ids), removed=vacated, added=added, moved=moved)
        return None

    def _admit(self, request):
        """A request that comes back has the same parameters and prompt, and a new list for its output."""
        new = SimpleNamespace(req_id=request.id, sampling_params=request.params, prompt_token_ids=request.prompt)
        state = self.requests.setdefault(request.id, new)
        state.output_token_ids = list(request.token_ids)
        return state.sampling_params, state.prompt_token_ids, state.output_token_ids

    def _sample(self, requests, ends):
        outputs = [self.requests[request.id].output_token_ids for request in requests]
        if self._plug_ins:  # with none, nobody needs the placeholders repaired
            for request, output in zip(requests, outputs, strict=True):
                output[-1:] = request.token_ids[-1:]
        discarded = self.discard_request_mask.np = np.array([ends[each] < len(each.all_ids) for each in requests])
        metadata = SimpleNamespace(rows=[request.row() for request in requests], plug_ins=self._plug_ins)
        self.input_batch.sampling_metadata = metadata
        logits = stages.logits_after(request.all_ids[: ends[request]] for request in requests)
        sampled = self.sampler.forward(logits=logits.to(self.device), sampling_metadata=metadata)
        for row in np.flatnonzero(~discarded):
            requests[row].take(sampled, row)
            outputs[row].append(-1 if self._is_async else requests[row].token_ids[-1])
