"""Which processors exist, and which of them a request turns on. It needs no vocabulary and holds no sequence."""
