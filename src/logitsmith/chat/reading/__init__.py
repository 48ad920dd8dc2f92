"""From a reply's text, as it comes, to its thinking, its answer and its tool calls."""
