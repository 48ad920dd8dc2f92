"""How a model spells tool calls, and the graph of the calls that one request allows."""
