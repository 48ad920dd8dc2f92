"""Intersects and negates regular expressions, for which a `pattern` has no syntax that llguidance reads."""
