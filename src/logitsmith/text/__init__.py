"""From prompts to tokens, from tokens to text, and the stop rules: all that the engine and the hosts share of text."""
