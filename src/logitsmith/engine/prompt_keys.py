"""The keys of a prompt that is given as a mapping. In a file of requests they stand beside the sampling parameters."""

PROMPT_KEYS = ("prompt", "messages", "chat_template_kwargs", "output_ids")
