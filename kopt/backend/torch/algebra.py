"""Products and factorizations on PyTorch."""

import torch

from ..base import FULL, Algebra, Function, Precision, Tensor


@torch.library.custom_op("kopt::tensorfloat32_matmul", mutates_args=())
def tensorfloat32_matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """An operation of its own, so that a recording or a compiled graph keeps the switch."""
    switch = torch.backends.cuda.matmul
    before, switch.fp32_precision = switch.fp32_precision, "tf32"
    try:
        return a @ b
    finally:
        switch.fp32_precision = before


tensorfloat32_matmul.register_fake(torch.matmul)


class TorchAlgebra(Algebra):
    def matmul(self, a: Tensor, b: Tensor, precision: Precision = FULL) -> Tensor:
        if precision.on_gpu == "tensorfloat32" and a.is_cuda:
            return tensorfloat32_matmul(a, b)
        return (self.narrowed(a, precision) @ self.narrowed(b, precision)).to(a.dtype)

    def narrowed(self, x: Tensor, precision: Precision) -> Tensor:
        dtype = precision.on_cpu if x.is_cpu else precision.on_gpu
        return x.bfloat16() if dtype == "bfloat16" else x

    def factorize(self, x: Tensor, by_lapack: Function, by_products: Function) -> Tensor:
        return by_lapack(x) if x.is_cpu else by_products(x)

    def eigh(self, x: Tensor) -> tuple[Tensor, Tensor]:
        values, vectors = torch.linalg.eigh(_with_lapack(x))
        return values.to(x.device), vectors.to(x.device)

    def orthonormal(self, x: Tensor, near: Tensor) -> Tensor:
        return torch.linalg.qr(_with_lapack(x)).Q.to(x.device)


def _with_lapack(x: Tensor) -> Tensor:
    """Only these devices can factorize. Apple's MPS, for one, can't."""
    return x if x.device.type in ("cpu", "cuda") else x.cpu()
