"""torch's product of two FP8 factors, with a scale for each row or for each 128 inputs."""

import torch
import torch.nn.functional as F
from torch import Tensor

from workers.quantization.matrices import Quantized

_BLOCK = 128
_ROWS_MULTIPLE = 4  # that cuBLAS needs with block scales


def takes(matrix: Quantized) -> bool:
    return matrix.fp8_inputs and matrix.gains is None and matrix.group in (matrix.inputs, _BLOCK)


def multiply(codes: Tensor, scales: Tensor, matrix: Quantized) -> Tensor:
    """`codes` and `scales` are the activations, as `narrow` gives them."""
    rows = len(codes)
    has_blocks = matrix.group < matrix.inputs
    if has_blocks:
        if spare := -rows % _ROWS_MULTIPLE:
            codes = F.pad(codes, (0, 0, 0, spare))
            scales = F.pad(scales, (0, 0, 0, spare))
        scales = scales.T.contiguous().T  # One block's scales must be neighbours.
    out = torch._scaled_mm(
        codes.view(torch.float8_e4m3fn),
        matrix.data.view(torch.float8_e4m3fn).T,
        scale_a=scales,
        scale_b=matrix.scales.T.contiguous() if has_blocks else matrix.scales.view(1, -1),
        bias=matrix.bias,
        out_dtype=matrix.dtype,
        use_fast_accum=not has_blocks,
    )
    return out[:rows]
