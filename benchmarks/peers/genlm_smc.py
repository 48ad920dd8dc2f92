"""genlm-control's SMC under a regex, as a child process in that package's own environment.

Its arguments are the model's name, the regex and the prompt's ids as JSON. For each line of input, `particles
max_tokens`, it runs one search and prints how many tokens its particles hold. Written against genlm-control 0.4.1.
"""

import asyncio
import json
import sys

from genlm.control import AWRS, BoolFSA, PromptedLLM


async def main(model: str, regex: str, prompt_ids: str) -> None:
    llm = PromptedLLM.from_name(model, "hf", prompt_ids=json.loads(prompt_ids), hf_opts={"torch_dtype": "float32"})
    sampler = AWRS(llm, BoolFSA.from_regex(regex).coerce(llm, f=b"".join))
    for line in sys.stdin:
        particles, max_tokens = map(int, line.split())
        llm.model.clear_cache()
        llm.model.cache_kv(llm.prompt_ids)  # or it would read the prompt again for every token
        sequences = await sampler.smc(n_particles=particles, ess_threshold=0.5, max_tokens=max_tokens)
        print(sum(map(len, sequences.contexts)), flush=True)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
