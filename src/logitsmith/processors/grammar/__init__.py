"""`structured_outputs`: from a schema, regex, choice or grammar to a mask at each step."""
