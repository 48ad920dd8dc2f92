"""Finds a way to finish: tokens that take a matcher to a point where its grammar may end."""
