"""Thinking blocks: their markers, and the budget that ends them."""
