"""The definition of contributions, written naively in float64: every example's share of the weights is stored.

It shares no code with the package. An optimizer's frozen scaling is read from its state after each real step.
"""

import copy

import numpy as np
import torch
from torch import optim
from torch.nn.utils import parameters_to_vector, vector_to_parameters


def share_step(optimizer, group, parameter, before, old_state, shares, gradients, momentum):
    """Moves the (sources, *shape) `shares` by one step, given their `gradients`. Returns the new momentum."""
    state, lr, decay = optimizer.state.get(parameter, {}), float(group["lr"]), group["weight_decay"]
    kind, step = type(optimizer), float(state.get("step", 0))
    gradients = -gradients if group["maximize"] else gradients
    if group.get("decoupled_weight_decay") or kind in (optim.AdamW, optim.Adafactor):
        shares *= 1 - lr * decay
    else:
        gradients = gradients + decay * shares
    if "betas" in group:
        beta1, beta2 = group["betas"]
        momentum = beta1 * momentum + (1 - beta1) * gradients
    if kind is optim.SGD:
        if group["momentum"]:
            fresh = old_state.get("momentum_buffer") is None
            momentum = group["momentum"] * momentum + (1 if fresh else 1 - group["dampening"]) * gradients
            gradients = gradients + group["momentum"] * momentum if group["nesterov"] else momentum
        shares -= lr * gradients
    elif kind in (optim.Adam, optim.AdamW):
        square = state["max_exp_avg_sq" if group["amsgrad"] else "exp_avg_sq"] / (1 - beta2**step)
        shares -= lr * momentum / (1 - beta1**step) / (square.sqrt() + group["eps"])
    elif kind is optim.Adamax:
        shares -= lr * momentum / (1 - beta1**step) / state["exp_inf"]
    elif kind is optim.NAdam:
        mu, mu_next = (beta1 * (1 - 0.5 * 0.96 ** (t * group["momentum_decay"])) for t in (step, step + 1))
        product = float(state["mu_product"])
        blend = mu_next * momentum / (1 - product * mu_next) + (1 - mu) * gradients / (1 - product)
        shares -= lr * blend / ((state["exp_avg_sq"] / (1 - beta2**step)).sqrt() + group["eps"])
    elif kind is optim.RAdam:
        top = 2 / (1 - beta2) - 1
        rho, factor = top - 2 * step * beta2**step / (1 - beta2**step), 1
        if rho > 5:
            factor = ((rho - 4) * (rho - 2) * top / ((top - 4) * (top - 2) * rho) * (1 - beta2**step)) ** 0.5
            factor = factor / (state["exp_avg_sq"].sqrt() + group["eps"])
        shares -= lr * factor * momentum / (1 - beta1**step)
    elif kind is optim.RMSprop:
        spread = (state["square_avg"] - state.get("grad_avg", torch.zeros(())) ** 2).sqrt() + group["eps"]
        momentum = group["momentum"] * momentum + gradients / spread
        shares -= lr * momentum
    elif kind is optim.Adagrad:
        shares -= lr / (1 + (step - 1) * group["lr_decay"]) * gradients / (state["sum"].sqrt() + group["eps"])
    elif kind is optim.ASGD:
        eta = float(old_state.get("eta", torch.tensor(lr)))
        shares -= eta * (gradients + group["lambd"] * shares)
    elif kind is optim.Adadelta:
        earlier = old_state.get("acc_delta", 0) + group["eps"]
        shares -= lr * gradients * (earlier / (state["square_avg"] + group["eps"])).sqrt()
    else:  # Adafactor: the step's overall size is read off the real step
        floor = group["eps"][0] or torch.finfo(torch.float64).eps
        variance = state.get("variance")
        if variance is None:
            variance = state["row_var"] @ state["col_var"] / state["row_var"].mean(-2, keepdim=True).clamp(min=floor)
        scaled = gradients / variance.clamp(min=floor**2).sqrt()
        real = parameter.detach() - before * (1 - lr * decay)
        shares -= scaled * (real.norm() / scaled.sum(0).norm()).nan_to_num()
    return momentum


class Naive:
    """Trains like a recorder's loop, and adds up contributions with `points` Gauss points on each step.

    Sources 0 to N-1 are the examples. Source N is the initial weights with the regulariser.
    """

    def __init__(self, model, optimizers, loss, examples, queries, output=None, regularizer=None, points=6):
        self.model, self.optimizers, self._loss, self._regularizer = model, optimizers, loss, regularizer
        self.queries, self.points = queries, points
        self.output = output or (lambda model, batch: -loss(model, batch).reshape(len(batch[0]), -1).sum(1))
        self.parameters = [p for p in model.parameters() if p.requires_grad]
        self.shares = {p: torch.cat([p.new_zeros(examples, *p.shape), p.detach()[None]]) for p in self.parameters}
        self.gradients = {p: torch.zeros_like(share) for p, share in self.shares.items()}
        self.momenta = {}
        self.totals, self.unattributed = 0, 0
        self.last = self.evaluate(parameters_to_vector(self.parameters).detach())[0]

    def backward(self, batch, ids, reduce):
        losses = self._loss(self.model, batch)
        (weights,) = torch.autograd.grad(reduce(losses), losses, retain_graph=True)
        terms = [(int(id_), term.sum()) for id_, term in zip(ids, losses * weights, strict=True)]
        terms += [(-1, self._regularizer(self.model))] if self._regularizer else []
        for source, term in terms:
            gradients = torch.autograd.grad(term, self.parameters, retain_graph=True, materialize_grads=True)
            for parameter, gradient in zip(self.parameters, gradients, strict=True):
                self.gradients[parameter][source] += gradient
        sum(term for _, term in terms).backward()

    def clip(self, max_norm):
        factor = min(1, max_norm / (float(torch.nn.utils.clip_grad_norm_(self.parameters, max_norm)) + 1e-6))
        for gradient in self.gradients.values():
            gradient *= factor

    def step(self):
        start, earlier = parameters_to_vector(self.parameters).detach(), self.flat_shares()
        for optimizer in self.optimizers:
            before = {p: (p.detach().clone(), copy.deepcopy(optimizer.state.get(p, {}))) for p in self.parameters}
            optimizer.step()
            for group in optimizer.param_groups:
                for p in (p for p in group["params"] if p.grad is not None):
                    held = self.shares[p], self.gradients[p], self.momenta.get(p, 0)
                    self.momenta[p] = share_step(optimizer, group, p, *before[p], *held)
        end, mean = parameters_to_vector(self.parameters).detach(), 0
        for node, weight in zip(*np.polynomial.legendre.leggauss(self.points), strict=True):
            mean = mean + weight / 2 * self.evaluate(start.lerp(end, (node + 1) / 2), jacobian=True)[1]
        self.totals = self.totals + mean @ (self.flat_shares() - earlier).T
        self.unattributed = self.unattributed + self.evaluate(start)[0] - self.last
        self.last = self.evaluate(end)[0]

    def zero_grad(self):
        self.model.zero_grad()
        for gradient in self.gradients.values():
            gradient.zero_()

    def flat_shares(self):
        return torch.cat([share.reshape(len(share), -1) for share in self.shares.values()], 1)

    def evaluate(self, vector, jacobian=False):
        model = copy.deepcopy(self.model).eval()
        parameters = [p for p in model.parameters() if p.requires_grad]
        vector_to_parameters(vector.clone(), parameters)
        values = self.output(model, self.queries)
        rows = [
            torch.autograd.grad(v, parameters, retain_graph=True, materialize_grads=True) for v in values if jacobian
        ]
        return values.detach(), torch.stack([torch.cat([g.flatten() for g in row]) for row in rows]) if rows else None

    @property
    def contributions(self):
        return self.totals[:, :-1]

    @property
    def regularization(self):
        return self.totals[:, -1]
