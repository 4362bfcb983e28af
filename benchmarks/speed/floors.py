"""The arithmetic in a job, and the least seconds that each feature can take for it on a machine."""

from dataclasses import dataclass

from torch import nn
from torch.utils.flop_counter import FlopCounterMode

PATH_STEPS = 10  # that the path kernel sums by default


@dataclass(frozen=True)
class Passes:
    """One example's FLOPs in matrix products and convolutions, and the model's shapes."""

    forward: float
    backward: float
    parameters: int  # trained ones, less embedding tables, of which a step needs only some rows
    layers: tuple[tuple[int, int, int], ...]  # inputs, outputs and positions of each linear or convolutional layer
    logits: int
    coupled: bool  # by batch statistics

    @classmethod
    def count(cls, model, loss, batch):
        layers, logits = [], []

        def note_layer(layer, _, result):
            outputs = len(layer.weight)
            if layer.weight.requires_grad:
                layers.append((layer.weight[0].numel(), outputs, result[0].numel() // outputs))

        kinds = nn.Linear, nn.Conv1d, nn.Conv2d
        hooks = [each.register_forward_hook(note_layer) for each in model.modules() if isinstance(each, kinds)]
        hooks.append(model.register_forward_hook(lambda *call: logits.append(getattr(call[2], "logits", call[2]))))
        with FlopCounterMode(display=False) as forward:
            losses = loss(model.train(), batch)
        losses = losses[0] if isinstance(losses, tuple) else losses
        with FlopCounterMode(display=False) as backward:
            losses.sum().backward()
        for hook in hooks:
            hook.remove()
        tables = {each.weight for each in model.modules() if isinstance(each, nn.Embedding)}
        return cls(
            forward.get_total_flops() / len(losses),
            backward.get_total_flops() / len(losses),
            sum(each.numel() for each in model.parameters() if each.requires_grad and each not in tables),
            tuple(layers),
            logits[0][0].numel(),
            any(isinstance(each, nn.modules.batchnorm._BatchNorm) for each in model.modules()),
        )

    def pair(self, outputs=1, *, weighted=False):
        """FLOPs for the dot product of two examples' gradients: from the formed gradients, or from their factors.

        The factors do not help where each element is `weighted` by itself, as under Adam.
        """
        orders = [(outputs * a * b, positions**2 * (a + outputs * b)) for a, b, positions in self.layers]
        return 2 * sum(formed if weighted else min(formed, factored) for formed, factored in orders)

    def gram(self, examples, outputs=1, *, weighted=False):
        """FLOPs for a symmetric tangent kernel.

        Here and below, `backward` alone stands for a forward pass and a backward one that forms no weight gradient.
        """
        return examples * self.backward + examples**2 / 2 * self.pair(outputs, weighted=weighted)


@dataclass(frozen=True)
class Work:
    """A training run. Each method takes a Machine and the number of queries, and gives seconds."""

    example: Passes
    examples: int
    steps: int
    batch: float  # the mean size
    query: Passes | None = None  # where queries are not the size of examples
    adaptive: bool = True  # whether the optimizer scales each weight by itself, as Adam does

    @property
    def step(self):
        return self.batch * (self.example.forward + self.example.backward)

    def retrain(self, machine, queries=0):
        return self._sweep(machine, 0, self.example.parameters)

    def explain(self, machine, queries):
        query = self.query or self.example
        # Unless the optimizer is adaptive, a first dense layer's adjoint stays a vector times the query's input.
        inputs, outputs, positions = self.example.layers[0] if self.example.layers else (0, 0, 0)
        spared = (inputs - 1) * outputs if positions == 1 and not self.adaptive else 0
        held = self.example.parameters - spared
        products = 2 * queries * self.batch * held
        if self.example.coupled:  # a directional derivative for each query, or a backward pass for each example
            backward = self.batch * self.example.backward
            products = min(queries * backward, self.batch * backward + products)
        return self._sweep(
            machine, queries * (2 * query.forward + query.backward - 2 * spared) + products, queries * held
        )

    def effects(self, machine, queries):
        """A Gauss-Newton product for each query: by two passes, or from the batch's Jacobian, formed once."""
        example, free = self.example, max(1, self.example.logits - 1)
        orders = 2 * queries * example.backward, free * (example.backward + 4 * queries * example.parameters)
        share = 1 - 1 / self.steps  # nothing comes before the first step, so it needs no product
        return self._sweep(machine, share * self.batch * min(orders), queries * example.parameters)

    def similar(self, machine, queries):
        flops = self.examples * (self.example.backward + queries * self.example.pair(weighted=self.adaptive))
        return machine.arithmetic(min(PATH_STEPS, self.steps) * flops)

    def audit(self, machine, queries=0):
        return machine.arithmetic(self.examples * self.example.forward)

    def _sweep(self, machine, flops, values):
        """At each step, the replay and `flops`, or one pass over that many `values` if that takes longer."""
        traffic = machine.traffic(4 * values)
        return self.steps * max(machine.arithmetic(self.step + flops), traffic)
