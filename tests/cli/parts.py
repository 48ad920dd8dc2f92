from logitsmith import Processor


class Quoter(Processor):
    """Keeps, and stops for, text that a terminal or rich could act on."""

    name = "quoter"

    def observe_token(self, history, token):
        token.keep("\x1b[2J\n\u202e")
        token.stop("[red]enough")
