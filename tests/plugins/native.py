class Native:
    """Can be neither pickled nor copied, like a parser written in another language."""

    count = 0

    def __reduce_ex__(self, protocol):
        raise TypeError("cannot pickle")
