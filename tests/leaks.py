"""What a sampler or an engine still holds."""


def live_slots(sampler):
    """The slots that requests hold. Those that measure raw logits for observers are the sampler's own."""
    measuring = sampler._pipeline._tokens._measuring_slots
    return len(sampler._state.slots) - len(sampler._state._free_slots) - len(measuring)


def assert_idle(engine):
    """An engine must hold nothing once every request has ended."""
    counts = engine.counts()
    assert not (engine.busy or len(engine.sampler) or counts.running or counts.waiting or counts.cache_usage), counts
