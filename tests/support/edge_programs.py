"""Seeded random message passing in plain PyTorch, checked with and without `accelerate`."""

import random
import warnings

import torch
import torch.nn.functional as F
from torch_geometric.utils import scatter, softmax

import edgefuse as ef

UNARY = [
    *(torch.tanh, torch.sigmoid, torch.sin, torch.cos, torch.relu, torch.abs, torch.neg, torch.erf),
    *(F.silu, F.gelu, F.softplus, F.elu, F.leaky_relu, F.mish, F.logsigmoid, F.hardtanh),
    *(torch.asinh, F.softshrink),
    lambda x: (x.square() + 0.5).sinc(),
    lambda x: x.clamp(-2, 2).exp(),
    lambda x: (x.square() + 1).log(),
    lambda x: (x.square() + 0.5).rsqrt(),
    lambda x: (x.abs() + 1) ** 0.7,
    lambda x: 0.3 * x - 1,
    lambda x: x.clone().mul_(1.5).relu_(),
    lambda x: x.masked_fill(x > 0.77, 0.5),
    lambda x: x + x.detach().tanh(),
]
BINARY = [
    *(torch.add, torch.sub, torch.mul, torch.mul, torch.maximum, torch.minimum, torch.logaddexp),
    lambda a, b: a / (b.square() + 1),
    lambda a, b: torch.where(a > 0.123, b, a),
    lambda a, b: torch.lerp(a, b, 0.25),
]
OVER_FEATURES = [
    lambda x, dim: x.sum(dim, keepdim=True),
    lambda x, dim: x.mean(dim, keepdim=True),
    lambda x, dim: x.amax(dim, keepdim=True),
    lambda x, dim: (x.square().sum(dim, keepdim=True) + 1).sqrt(),
    lambda x, dim: torch.linalg.vector_norm(x.abs() + 1, dim=dim, keepdim=True),
    lambda x, dim: x.softmax(dim),
    lambda x, dim: x.log_softmax(dim) + x,
    lambda x, dim: x.logsumexp(dim, keepdim=True),
    lambda x, dim: torch.linalg.vector_norm(x.abs() + 1, 3, dim, keepdim=True),
    lambda x, dim: x.narrow(dim, 0, min(x.size(dim), 3)).tanh().prod(dim, keepdim=True),
    lambda x, dim: x.flip(dim),
    lambda x, dim: x.roll(1, dim),
    lambda x, dim: F.pad(x, (0, 0) * (2 - dim) + (2, 0), value=0.5).narrow(dim, 1, x.size(dim)),
    lambda x, dim: F.glu(torch.cat([x, x.cos()], dim), dim),
    lambda x, dim: F.group_norm(x, x.size(1) if dim == 2 else 1, eps=0.1),
    lambda x, dim: F.layer_norm(x, x.shape[dim:], eps=0.1),
]


class RandomProgram:
    """Every value is [rows, heads, channels], where either may be 1. A call repeats all draws."""

    def __init__(self, seed, device="cpu"):
        self.seed, self.device, self.inputs = seed, device, []
        draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
        self.heads, self.channels = draw.choice([1, 2, 3, 4]), draw.choice([1, 2, 3, 5, 8, 20, 32])
        num_src = draw.randint(2, 30)
        self.sizes = [num_src, draw.choice([num_src, draw.randint(2, 30)]), draw.randint(2, 5)]
        self.num_edges = draw.choice([num_src, draw.randint(2, 60), draw.randint(100, 300)])
        # Skewed, so that there are hubs and empty rows.
        skewed = torch.rand(3, self.num_edges, generator=generator) ** draw.choice([1, 4])
        self.all_ids = (skewed * torch.tensor(self.sizes)[:, None]).long().to(device)
        self.generator = generator

    def __call__(self, inputs):
        """With `inputs` empty, it fills them in as it goes."""
        self.draw, self.inputs, self.num_read = random.Random(self.seed + 1), inputs, 0
        self.axes = random.Random(self.seed + 2)
        self.ids = [*self.all_ids[:2], self.all_ids[2].clone()]
        draw, values = self.draw, [self.gathered(), self.gathered()]
        for _ in range(draw.randint(1, 6)):
            values.append(self.step(values[-1], draw.choice(values)))
        outputs = [self.reduced(values[-1], draw.choice([1, 1, 1, 0, 2]))]
        if draw.random() < 0.3:
            outputs.append(self.reduced(draw.choice(values), 1))
        if draw.random() < 0.2:  # a product on the nodes, which the rest cannot be put off beyond
            outputs[0] = self.linear(outputs[0])
        if draw.random() < 0.3:
            outputs.append(draw.choice(values))
        return [each.movedim(0, self.axis()) for each in outputs]

    def input(self, *shape):
        if self.num_read == len(self.inputs):
            fresh = torch.randn(shape, generator=self.generator).double().to(self.device)
            self.inputs.append(fresh.requires_grad_())
        self.num_read += 1
        return self.inputs[self.num_read - 1]

    def features(self):
        return self.draw.choice([self.heads] * 3 + [1]), self.draw.choice([self.channels] * 3 + [1])

    def gathered(self):
        end = self.draw.choice([0, 0, 1, 1, 2])
        table, ids = self.input(self.sizes[end], *self.features()), self.ids[end]
        axis = self.axis()
        table = table.movedim(0, axis)
        if self.draw.random() < 0.5:
            return table[(*[slice(None)] * axis, ids)].movedim(axis, 0)
        return table.index_select(axis, ids).movedim(axis, 0)

    def axis(self):
        """Where the rows are for one operation. In one program of three, that varies."""
        return self.axes.randrange(3) if self.seed % 3 == 2 else 0

    def linear(self, x, columns=None):
        columns = columns or self.channels
        weight = self.input(columns, x.size(-1)) / x.size(-1) ** 0.5
        bias = self.input(columns) if self.draw.random() < 0.5 else None
        axis = min(self.axis(), x.dim() - 2)
        return F.linear(x.movedim(0, axis), weight, bias).movedim(axis, 0)

    def typed(self, x):
        """With a matrix for each type or for each edge, shared by the heads or not."""
        draw, x = self.draw, x.expand(-1, -1, self.channels)
        shape = (draw.choice([1, x.size(1)]), self.channels, self.channels)
        end = draw.choice([2, 2, 1, None])
        matrices = self.input(self.num_edges if end is None else self.sizes[end], *shape)
        matrices = matrices if end is None else matrices[self.ids[end]]
        matrices = draw.choice([matrices, matrices.tanh(), matrices.transpose(2, 3)])
        if draw.random() < 0.5:
            return (matrices @ x.unsqueeze(3)).squeeze(3) / self.channels**0.5
        return torch.einsum("ehi,ehio->eho", x, matrices) / self.channels**0.5

    def step(self, x, other):
        draw, kind = self.draw, self.draw.randrange(13)
        if kind > 10:  # an MLP, wide enough for tensor cores
            hidden = draw.choice(UNARY)(self.linear(x.flatten(1), draw.choice([17, 32])))
            hidden = draw.choice(UNARY)(self.linear(hidden, draw.choice([16, 20])))
            return self.linear(hidden, x.size(1) * x.size(2)).view(x.shape)
        if kind < 2:
            return draw.choice(UNARY)(x)
        if kind < 5:
            makers = [self.gathered, lambda: other, lambda: self.input(*self.features())[None]]
            makers.append(lambda: self.input(self.num_edges, *self.features()))
            function, axis = draw.choice(BINARY), self.axis()
            pair = [each.movedim(0, axis) for each in (x, draw.choice(makers)())]
            return function(*pair).movedim(axis, 0)
        if kind == 5:
            return draw.choice(OVER_FEATURES)(x, draw.choice([1, 2]))
        if kind == 6:
            both = torch.cat([x.flatten(1), other.flatten(1)], dim=1)
            return self.linear(both, self.heads * self.channels).view(-1, self.heads, self.channels)
        if kind == 7:
            return self.linear(x) if self.seed % 4 < 2 else self.typed(x)
        if kind == 8:
            if draw.random() < 0.3:  # which is not put off, so both are computed
                other, x = torch.broadcast_tensors(other, x)
            both = [each.expand(-1, self.heads, self.channels) for each in (x, other)]
            first, second = torch.stack(both, -1).unbind(-1)
            return first[:, :1] * second[..., -1:] + first
        end = draw.choice([0, 1, 1, 1, 2])
        if kind == 9:
            return softmax(x, self.ids[end], num_nodes=self.sizes[end]) * other
        return x - self.reduced(other, end)[self.ids[end]]

    def reduced(self, x, end):
        ids, size = self.ids[end], self.sizes[end]
        how = self.draw.choice(["sum", "sum", "mean", "max", "min", "index_add", "onto"])
        if how == "index_add":
            return x.new_zeros(size, *x.shape[1:]).index_add_(0, ids, x)
        if how != "onto":
            axis = self.axis()
            return scatter(x.movedim(0, axis), ids, axis, size, how).movedim(axis, 0)
        reduce, include_self = self.draw.choice(["sum", "mean", "amax"]), self.draw.random() < 0.5
        start, index = self.input(size, *x.shape[1:]), ids.view(-1, 1, 1).expand_as(x)
        return start.scatter_reduce(0, index, x, reduce, include_self=include_self)


def derivatives(program, inputs):
    """The outputs, their gradient by both routes, and the gradient of that."""
    outputs = program(inputs)
    loss = sum((output + wave(output)).square().sum() for output in outputs)
    options = {"allow_unused": True, "materialize_grads": True}
    first = torch.autograd.grad(loss, inputs, retain_graph=True, **options)
    again = torch.autograd.grad(loss, inputs, create_graph=True, **options)
    second = torch.autograd.grad(
        sum((each * wave(each)).sum() for each in again), inputs, **options
    )
    return [each.detach().double() for each in (*outputs, *first, *again, *second)]


def wave(like):
    return torch.arange(like.numel(), dtype=like.dtype, device=like.device).cos().view(like.shape)


def check(seed, device="cpu"):
    """Odd seeds run in fp32, and may err ten times as much as PyTorch does there."""
    program, inputs = RandomProgram(seed, device), []
    program(inputs)
    expected = derivatives(program, inputs)
    if seed % 2:
        inputs = [each.detach().float().requires_grad_() for each in inputs]
    plain = derivatives(program, inputs)
    fused = ef.accelerate(program)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", "a fused layer runs in plain PyTorch")
        actual = derivatives(fused, inputs)
    scale = max(each.abs().max() for each in expected) + 1
    for place, (ours, theirs, exact) in enumerate(zip(actual, plain, expected, strict=True)):
        allowed = 10 * (theirs - exact).nan_to_num(0).abs().max() + scale * (
            1e-5 if seed % 2 else 1e-11
        )
        assert ours.shape == exact.shape
        assert (ours - exact).abs().max() <= allowed, f"seed {seed}, result {place}"
