"""Custom functions as people write them. Each applies a linear layer."""

import torch
import torch.nn.functional as F


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, treat=lambda grad: grad):
        ctx.save_for_backward(x, weight)
        ctx.treat = treat
        return F.linear(x, weight)

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight, ctx.treat(grad.flatten(0, -2).T @ x.flatten(0, -2)), None


class Recompute(torch.autograd.Function):
    """Runs its block again in backward, and returns the gradients of the weights, which are among its inputs."""

    @staticmethod
    def forward(ctx, block, x, *weights):
        ctx.block, ctx.x, ctx.weights = block, x, weights
        return block(x)

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            x = ctx.x.detach().requires_grad_()
            return None, *torch.autograd.grad(ctx.block(x), [x, *ctx.weights], grad, allow_unused=True)


class InnerBackward(torch.autograd.Function):
    """Runs its block again, and accumulates into the block's `.grad` by itself, as reversible layers do."""

    @staticmethod
    def forward(ctx, block, x):
        ctx.block = block
        ctx.save_for_backward(x)
        return block(x)

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            x = ctx.saved_tensors[0].detach().requires_grad_()
            ctx.block(x).backward(grad)
        return None, x.grad


class Rounded(torch.autograd.Function):
    """The straight-through estimator."""

    @staticmethod
    def forward(ctx, weight):
        return (4 * weight).round() / 4

    @staticmethod
    def backward(ctx, grad):
        return grad
