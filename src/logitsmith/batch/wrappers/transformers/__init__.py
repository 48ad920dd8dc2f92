"""`from_transformers`, and what it knows of transformers' own classes."""
