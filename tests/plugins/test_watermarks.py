"""transformers' watermarks, written by our engine under preemption and read by transformers' own code."""

import math

import torch
import transformers

from logitsmith import LLM, SamplingParams
from logitsmith.batch import from_transformers
from tests.engine.tiny import EOS, VOCAB, random_prompts, save_model

GREEN = transformers.WatermarkingConfig(bias=3.0, hashing_key=104729)
SYNTH_ID = transformers.SynthIDTextWatermarkingConfig(ngram_len=3, keys=[654, 400, 836, 123, 340, 443, 597, 160])


def synth_id_z_score(token_ids):
    """How many standard deviations the mean g-value is above a fair coin's."""
    reader, ids = SYNTH_ID.construct_processor(VOCAB, "cpu"), torch.tensor([token_ids])
    g_values = reader.compute_g_values(ids)[reader.compute_context_repetition_mask(ids)].float()
    return (g_values.mean().item() - 0.5) * 2 * math.sqrt(g_values.numel())


def test_each_watermark_is_found_after_preemption_and_only_where_it_was_asked_for(tmp_path):
    model = save_model(tmp_path)
    processors = [
        from_transformers(transformers.WatermarkLogitsProcessor, name="green", **GREEN.to_dict()),
        from_transformers(SYNTH_ID.construct_processor(VOCAB, "cpu"), name="synth_id"),
    ]
    base = SamplingParams(temperature=1.5, top_k=100, max_tokens=48, ignore_eos=True, seed=0)
    params = [base, base.replace(processors={"green": {}}), base.replace(processors={"synth_id": {}})]

    def generate(**options):
        llm = LLM(tmp_path, processors=processors, **options)
        results = llm.generate(random_prompts(4, 4, 4), params)
        return [result.choices[0].token_ids for result in results], llm._engine.counts().preemptions

    (texts, preemptions), unbroken = generate(kv_cache_tokens=96), generate()
    assert preemptions >= 2 and unbroken == (texts, 0)
    model.config.bos_token_id = EOS  # the detector needs one
    detector = transformers.WatermarkDetector(model.config, "cpu", GREEN)
    assert detector(torch.tensor(texts)).tolist() == [False, True, False]
    assert [synth_id_z_score(text) > 3 for text in texts] == [False, False, True]
