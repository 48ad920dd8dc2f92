"""What explain says of a stage beyond its numbers: the parameters that a processor set, its record and its stop."""

from collections import defaultdict

from logitsmith.contracts.records import unpack
from logitsmith.params.errors import brief
from logitsmith.sampler.pipeline.inputs import StepInputs

# The stages that a parameter governs, where they are not just the one of its own name.
_STAGES = {
    "temperature": ("temperature", "dynatemp", "greedy"),
    "temperature_last": ("temperature", "dynatemp"),
    "dynatemp_range": ("dynatemp",),
    "dynatemp_exponent": ("dynatemp",),
    "xtc_probability": ("xtc",),
    "xtc_threshold": ("xtc",),
}


def remarks(inputs: StepInputs, row: int) -> dict[str, str]:
    """By the name of the stage."""
    said: dict[str, list[str]] = defaultdict(list)
    setters: dict[str, str] = {}  # the processor that set each parameter last
    for name, settings in inputs.edits_of(row).settings:
        said[name] += [f"set {parameter} to {value:.4g}" for parameter, value in settings.items()]
        setters |= dict.fromkeys(settings, name)
    for parameter, name in setters.items():
        for stage in _STAGES.get(parameter, (parameter,)):
            said[stage].append(f"set by {name}")
    if observation := inputs.observed.get(row):
        for name, record in observation.records.items():
            said[name].append(f"kept {record:.4g}" if isinstance(record, float) else f"kept {brief(unpack(record))}")
        if observation.stop:
            said[observation.stop[0]].append(f"stopped: {observation.stop[1]}")
    return {name: "; ".join(dict.fromkeys(parts)) for name, parts in said.items()}
