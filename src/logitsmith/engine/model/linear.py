"""Linear layers for passes of a few tokens, as drafts, beams and small batches make."""

import torch

_FEW_TOKENS = range(2, 11)  # measured on AMD Zen 3; past these, the usual order is as fast or faster


class _Linear(torch.nn.Linear):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        """MKL takes up to twice as long for a few rows times the weights as for the weights times a few columns."""
        if input.numel() // self.in_features not in _FEW_TOKENS:
            return super().forward(input)
        product = (self.weight @ input.reshape(-1, self.in_features).T).T.contiguous()
        return (product if self.bias is None else product + self.bias).view(*input.shape[:-1], -1)


def speed_up_few_tokens(model: torch.nn.Module) -> None:
    for layer in model.modules() if torch.backends.mkl.is_available() else ():  # type: ignore[no-untyped-call]
        if type(layer) is torch.nn.Linear and layer.weight.is_cpu and layer.weight.dtype == torch.float32:
            layer.__class__ = _Linear
