"""CPU arithmetic for the operations that have only a CUDA kernel."""

import torch

aten = torch.ops.aten
ORDINARY_KEYS = (
    torch._C._dispatch_tls_local_include_set(),
    torch._C._dispatch_tls_local_exclude_set(),
)


def _fused_dropout(x, keep, generator=None):
    return aten.native_dropout(x, 1 - keep, True)


def cudnn_batch_norm(*args):
    return (*aten.native_batch_norm(*args), None)


def cudnn_batch_norm_backward(x, grad, weight, *rest):
    *statistics, eps, _ = rest
    return aten.native_batch_norm_backward(grad, x, weight, *statistics, True, eps, [True] * 3)


def log_sigmoid_backward(grad, x, buffer):
    """The CPU kernel wants a buffer that CUDA's forward leaves empty."""
    return grad * (-x).sigmoid()


def recur(x, weights, stride, h, c, settings):
    mode, _, _, layers, batch_first, dropout, train, both_ways, batch_sizes = settings[:9]
    assert not (dropout and train), "Mock GPUs have no dropout inside a recurrent layer."
    layer = (torch.rnn_relu, torch.rnn_tanh, torch.lstm, torch.gru)[mode]
    rest = h if c is None else (h, c), weights, stride == 4, layers, 0.0, train, both_ways
    return (
        layer(x, torch.tensor(batch_sizes), *rest) if batch_sizes else layer(x, *rest, batch_first)
    )


def _cudnn_rnn(x, weights, stride, flat, h, c, *settings):
    output, h, *c = recur(x, weights, stride, h, c, settings)
    nothing = x.new_empty(0)
    return output, h, *(c or [nothing]), nothing.byte(), nothing if flat is None else flat


def _cudnn_rnn_backward(x, weights, stride, flat, h, c, output, *rest):
    """Runs the forward again, under the autograd that a kernel is normally beneath."""
    with torch._C._ForceDispatchKeyGuard(*ORDINARY_KEYS), torch.enable_grad():
        x, h, c, *weights = (
            t if t is None else t.detach().requires_grad_() for t in (x, h, c, *weights)
        )
        results = recur(x, weights, stride, h, c, rest[3:])
        total = sum(
            (result * grad).sum() for result, grad in zip(results, rest) if grad is not None
        )
        torch.autograd.backward(total)
    return x.grad, h.grad, c if c is None else c.grad, [weight.grad for weight in weights]


CUDA_ONLY = {
    function.__name__: function
    for function in (
        _fused_dropout,
        log_sigmoid_backward,
        cudnn_batch_norm,
        cudnn_batch_norm_backward,
        _cudnn_rnn,
        _cudnn_rnn_backward,
    )
}
