"""Stand-ins for Transformer Engine's products and norms. They add in float32, and round once."""

import torch

from support.simulator.transformer_engine.calling import kernel, torch_dtype, unsupported


@kernel
def get_cublasLt_version():
    return 130101


@kernel
def get_num_cublas_streams():
    return 4


def _product(A, transpose_a, B, transpose_b):
    """In cuBLAS's column-major terms, so the result is B A."""
    assert A.dtype == B.dtype and A.is_contiguous() and B.is_contiguous()
    A, rows = A.flatten(0, -2).float(), B.flatten(0, -2).float()
    product = (rows.T if transpose_b else rows) @ (A.T if transpose_a else A)
    return product if transpose_b else product.unflatten(0, B.shape[:-1])


@kernel
def generic_gemm(
    A, transpose_a, B, transpose_b, out, quantizer, out_dtype, bias, bias_dtype, gelu, gelu_input, grad, workspace,
    workspace_size, accumulate, split_accumulator, comm_overlap=None, comm_type=None, extra_output=None,
    bulk_overlap=False, alpha=1.0, beta=None,
):  # fmt: skip
    unsupported(quantizer=quantizer, gelu=gelu, bulk_overlap=bulk_overlap)
    if comm_overlap is not None and comm_type.name == "AG":
        comm_overlap.gather()
    product, bias_gradient = alpha * _product(A, transpose_a, B, transpose_b), None
    if bias is not None and grad:
        bias_gradient = B.flatten(0, -2).float().sum(0).to(bias.dtype)
    elif bias is not None:
        product += bias
    if out is None:
        out = product.to(A.dtype if out_dtype is None else torch_dtype(out_dtype))
    else:
        out.copy_(product.view(out.shape) + ((1.0 if beta is None else beta) * out if accumulate else 0))
    if comm_overlap is not None and comm_type.name == "RS":
        comm_overlap.scatter(out, extra_output)
    return [out, bias_gradient, None, extra_output]


@kernel
def te_general_grouped_gemm(
    A, transpose_a, B, transpose_b, out, out_dtype, splits, biases, bias_dtype, single_output, gelu_inputs, grad,
    workspaces, workspace_size, accumulate, split_accumulator, processors,
):  # fmt: skip
    unsupported(gelu=any(t.numel() for t in gelu_inputs))
    outputs = out[0].flatten(0, -2).split(list(splits)) if single_output else out
    for a, b, bias, output in zip(A, B, biases, outputs, strict=True):
        product = _product(a, transpose_a, b, transpose_b)
        if bias.numel() and grad:
            bias.copy_(b.float().sum(0))
        elif bias.numel():
            product += bias
        output.copy_(product + output if accumulate else product)
    return biases


def _scaled(normal, weight, bias, out, quantizer, dtype, zero_centered):
    unsupported(quantizer=quantizer)
    result = normal * (weight.float() + zero_centered) + bias
    return result.to(torch_dtype(dtype)) if out is None else out.copy_(result)


@kernel
def rmsnorm_fwd(x, weight, eps, out, quantizer, dtype, margin, zero_centered):
    assert x.is_contiguous()
    inverse = (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()
    return [_scaled(x * inverse, weight, 0, out, quantizer, dtype, zero_centered), None, inverse.flatten()]


@kernel
def layernorm_fwd(x, weight, bias, eps, out, quantizer, dtype, margin, zero_centered):
    assert x.is_contiguous()
    variance, mean = torch.var_mean(x.float(), -1, correction=0, keepdim=True)
    inverse = (variance + eps).rsqrt()
    result = _scaled((x - mean) * inverse, weight, bias, out, quantizer, dtype, zero_centered)
    return [result, mean.flatten(), inverse.flatten()]


def _norm_gradients(gradient, x, mean, inverse, weight, zero_centered):
    rows, inverse = gradient.reshape(-1, len(weight)).float(), inverse.view(-1, 1)
    normal = (x.reshape(rows.shape) - (0 if mean is None else mean.view(-1, 1))) * inverse
    scaled = rows * (weight.float() + zero_centered)
    dx = scaled - normal * (scaled * normal).mean(-1, keepdim=True)
    dx = inverse * (dx if mean is None else dx - scaled.mean(-1, keepdim=True))
    return [dx.to(x.dtype).view(x.shape), (rows * normal).sum(0).to(weight.dtype), rows.sum(0).to(weight.dtype)]


@kernel
def rmsnorm_bwd(gradient, x, inverse, weight, margin, zero_centered):
    return _norm_gradients(gradient, x, None, inverse, weight, zero_centered)[:2]


@kernel
def layernorm_bwd(gradient, x, mean, inverse, weight, margin, zero_centered):
    return _norm_gradients(gradient, x, mean, inverse, weight, zero_centered)
