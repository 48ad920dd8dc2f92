"""From tokens to text, and the stop rules that the engine and every host share."""
