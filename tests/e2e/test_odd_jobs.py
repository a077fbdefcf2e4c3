"""Seeded jobs of odd modules and optimizers end with the same bits, whether resumed or not."""

import collections
import random

import pytest
import stepwell as sw
import torch
from support.torch_state import assert_same_bits
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrizations, prune

WIDTH, STEPS = 4, 7


class Layer(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.prepare()

    def prepare(self):
        pass

    def forward(self, values):
        return super().forward(values).tanh() * self.factor(values.detach())

    def factor(self, values):
        return 1


class Cached(Layer):
    """Computes with a Python copy of a buffer."""

    def prepare(self):
        self.register_buffer("scale", torch.ones(()))
        self.cached = 1.0

    def factor(self, _values):
        used, self.cached = self.cached, self.scale.mul_(0.9).item()
        return used

    def _load_from_state_dict(self, *arguments):
        super()._load_from_state_dict(*arguments)
        self.cached = self.scale.item()


class Hooked(Cached):
    _load_from_state_dict = nn.Module._load_from_state_dict

    def prepare(self):
        super().prepare()
        self.register_load_state_dict_post_hook(
            lambda own, _: setattr(own, "cached", own.scale.item())
        )


class Encoded(Layer):
    """Saves its weight in another form."""

    def _save_to_state_dict(self, state, prefix, keep_vars):
        super()._save_to_state_dict(state, prefix, keep_vars)
        state[f"{prefix}flipped"] = state.pop(f"{prefix}weight").flip(0)

    def _load_from_state_dict(self, state, prefix, *rest):
        self.reset_parameters()
        state[f"{prefix}weight"] = state.pop(f"{prefix}flipped").flip(0)
        super()._load_from_state_dict(state, prefix, *rest)


class Extra(Layer):
    def prepare(self):
        self.seen = []

    def factor(self, values):
        self.seen.append(values.mean(0))
        return 1 + torch.stack(self.seen).mean()

    def get_extra_state(self):
        return {"seen": list(self.seen), "note": "x" * len(self.seen)}

    def set_extra_state(self, state):
        self.seen = state["seen"]


class Growing(Layer):
    """Its buffers grow, appear, change their type and stop sharing their elements."""

    def prepare(self):
        self.register_buffer("history", torch.zeros(1))
        self.register_buffer("first", None)
        self.register_buffer("count", torch.tensor(0))
        self.register_buffer("spread", torch.ones(1).expand(WIDTH))

    def factor(self, values):
        self.history = torch.cat([self.history, values.mean().reshape(1)])
        self.first = values.max() if self.first is None else self.first
        self.count, self.spread = self.count + 0.25, self.spread + values[0] / 8
        return self.spread + self.history.mean() + self.first * self.count / 8


class Resizing(Growing):
    def _load_from_state_dict(self, state, prefix, *rest):
        for name in self._buffers:
            setattr(self, name, torch.empty_like(state[prefix + name]))
        super()._load_from_state_dict(state, prefix, *rest)


class Disguised(Layer):
    """The bytes of its tensors are not their values in order."""

    def prepare(self):
        self.weight = nn.Parameter(torch.randn(WIDTH, WIDTH).t())
        self.register_buffer("negated", torch._neg_view(torch.rand(WIDTH)))
        self.register_buffer("conjugate", torch.randn(WIDTH, dtype=torch.complex64).conj())
        self.register_buffer("stepped", torch.rand(2 * WIDTH)[::2])
        self.register_buffer("windows", torch.rand(WIDTH + 1).unfold(0, WIDTH, 1))

    def factor(self, values):
        for buffer in self.negated, self.conjugate, self.stepped, self.windows[0]:
            buffer.add_(values[0] / 4)
        return self.negated + self.conjugate.imag + self.stepped + self.windows[1]


def tied():
    first, second = Layer(), Layer()
    second.weight = first.weight
    return nn.Sequential(first, second)


LAYERS = [
    *(Layer, Cached, Hooked, Encoded, Extra, Growing, Resizing, Disguised, tied),
    lambda: nn.BatchNorm1d(WIDTH),
    lambda: nn.Sequential(Layer(), nn.Dropout(0.3)),
    lambda: parametrizations.weight_norm(Layer()),
    lambda: parametrizations.spectral_norm(Layer()),
    lambda: nn.utils.spectral_norm(Layer()),
    lambda: prune.random_unstructured(Layer(), "weight", 0.5),
]


def compiled(module):
    # PyTorch cannot compile what passes for compiled already, nor a DataParallel.
    awkward = hasattr(module, "_orig_mod") or hasattr(module, "module")
    return torch.compile(nn.Sequential(module) if awkward else module)


# None of these has to run for its names to be in the way.
WRAPPERS = [checkpoint_wrapper, compiled, nn.DataParallel, nn.Sequential]


def wrapped(module, choose):
    for _ in range(choose.choice([0, 0, 1, 2, 3])):
        module = choose.choice(WRAPPERS)(module)
    return module


Moments = collections.namedtuple("Moments", "first count")


class Tagged(torch.Tensor):
    pass


def nested(state, gradient):
    moments = state.setdefault("moments", [torch.zeros(gradient.shape, dtype=torch.float64)])
    counts = state.setdefault("counts", {"n": torch.tensor(2**40 + 1), "mode": "fast"})
    return moments[0].add_(gradient) * (counts["n"].add_(1) % 3) * len(counts["mode"])


def texts(state, gradient):
    state["log"], state["raw"] = state.get("log", "") + "é", state.get("raw", b"") + b"\xff"
    state["range"], state["shape"] = range(len(state["log"])), state.get("shape", gradient.shape)
    return gradient * len(state["raw"]) / state["shape"].numel()


def containers(state, gradient):
    recent = state.setdefault("recent", collections.deque(maxlen=2))
    recent.append(gradient.half())
    by_sign = state.setdefault("by_sign", collections.defaultdict(list))
    by_sign[len(by_sign)].append(1)
    order = state.setdefault("order", collections.OrderedDict(a=1, b=2))
    order.move_to_end(next(iter(order)))
    old = state.get("pair", Moments(torch.zeros_like(gradient), 0))
    state["pair"] = old._replace(first=old.first + gradient, count=old.count + 1)
    return (sum(recent) + state["pair"].first) * next(iter(order.values())) / len(by_sign)


def views(state, gradient):
    if "flat" not in state:
        state["flat"] = torch.zeros(gradient.numel() + 2)
        state["part"] = state["same"] = state["flat"][2:].view(gradient.shape)
    state["flat"].mul_(0.5)
    state["same"].add_(gradient)
    return state["part"]


def layouts(state, gradient):
    dense = state.setdefault("dense", torch.zeros(gradient.shape))
    turned = state.setdefault("turned", torch.zeros(gradient.shape[::-1]).t())
    dense.view(-1).add_(gradient.reshape(-1))
    turned.t().view(-1).add_(gradient.reshape(-1))
    return dense + turned


def subclass(state, gradient):
    if "tagged" not in state:
        state["tagged"] = torch.zeros(gradient.shape).as_subclass(Tagged)
        state["tagged"].decay = 0.5
    return state["tagged"].mul_(state["tagged"].decay).add_(gradient).as_subclass(torch.Tensor)


def growing(state, gradient):
    norms = torch.cat([state.get("norms", torch.ones(1)), gradient.norm().reshape(1)])
    state["norms"] = norms
    return gradient / norms.mean()


RULES = [nested, texts, containers, views, layouts, subclass, growing]


class Odd(torch.optim.Optimizer):
    def __init__(self, groups, rules):
        super().__init__(groups, {"lr": 0.01})
        self.rules, self.steps = rules, 0

    @torch.no_grad()
    def step(self):
        self.steps += 1
        for group in self.param_groups:
            for parameter in group["params"]:
                for rule in self.rules:
                    update = rule(self.state[parameter], parameter.grad).clamp(-1, 1)
                    parameter -= group["lr"] * update / self.steps

    def state_dict(self):
        return super().state_dict() | {"steps": self.steps}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.steps = state["steps"]


def train(location, seed, total, weights_seed):
    choose = random.Random(seed)
    torch.manual_seed(weights_seed)
    layers = [choose.choice(LAYERS)() for _ in range(choose.randint(1, 4))]
    plain = nn.Sequential(*layers)
    model = wrapped(nn.Sequential(*(wrapped(layer, choose) for layer in layers)), choose)
    parameters = list(model.parameters())
    cut = choose.randint(1, len(parameters))
    groups = [{"params": part} for part in (parameters[:cut], parameters[cut:]) if part]
    if choose.random() < 0.7:
        optimizer = Odd(groups, choose.sample(RULES, choose.randint(1, 3)))
    else:
        optimizer = getattr(torch.optim, choose.choice(["Adam", "Adagrad", "ASGD", "Rprop"]))(
            groups
        )
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    with sw.Run(location, every=None) as run:
        run.track(model=model, optimizer=optimizer, schedule=schedule)
        for _ in run.steps(total):
            optimizer.zero_grad()
            plain(torch.randn(3, WIDTH)).square().mean().backward()
            optimizer.step()
            schedule.step()
    return plain.state_dict(), optimizer.state_dict(), torch.get_rng_state()


@pytest.mark.parametrize(
    "seeds", [range(24), pytest.param(range(24, 300), marks=pytest.mark.long)], ids=str
)
def test_a_resumed_job_ends_as_an_unbroken_one(tmp_path, seeds):
    for seed in seeds:
        print("seed", seed)
        stops = sorted(random.Random(-seed).sample(range(1, STEPS), 2))
        # A later process starts from other weights and random numbers, and may keep none of them.
        for process, total in enumerate([*stops, STEPS]):
            resumed = train(tmp_path / f"resumed{seed}", seed, total, weights_seed=process)
        assert_same_bits(resumed, train(tmp_path / f"whole{seed}", seed, STEPS, weights_seed=0))
