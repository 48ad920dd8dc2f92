"""Dense processors around callables and transformers' processors, which expect one call for each token."""
