"""TRAK, from the run's final model alone and with more models from other seeds."""

import logging
from tempfile import TemporaryDirectory
from time import process_time

import torch
from trak import TRAKer
from trak.modelout_functions import AbstractModelOutput
from trak.projectors import BasicSingleBlockProjector

MODELS = 5
RIDGES = (0, 0.1, 1, 10, 100)  # in mean eigenvalues of the features' Gram matrix; 0 is its default
BATCH = 250


class Margins(AbstractModelOutput):
    """TRAK's output for classification, summed over tokens. `output` replaces it while queries are scored."""

    def __init__(self):
        self.output = None

    def get_output(self, model, weights, buffers, inputs, labels):
        logits, labels = torch.func.functional_call(model, (weights, buffers), inputs[None]), labels[None]
        if self.output:
            return self.output(lambda _: logits, (None, labels)).sum()
        chosen = labels[..., None] == torch.arange(logits.shape[-1])
        return (logits * chosen).sum() - logits.masked_fill(chosen, -torch.inf).logsumexp(-1).sum()

    def get_out_to_loss_grad(self, model, weights, buffers, batch):
        chances = model(batch[0]).softmax(-1).gather(-1, batch[1][..., None])
        return 1 - chances.flatten(1).mean(1, keepdim=True)


class KeptProjector(BasicSingleBlockProjector):
    """The default projector for the CPU draws its matrix again for each batch. This one draws it once for a model."""

    def free_memory(self):
        pass


def trials(workload, checkpoints, queries):
    start, task, seconds = process_time(), Margins(), []
    with TemporaryDirectory() as folder:
        peer = traker(workload, task, folder)
        for seed in range(MODELS):
            weights = (workload.train(seed) if seed else checkpoints[-1]).state_dict()
            task.output = None
            peer.load_checkpoint(weights, seed)
            for batch in zip(*(part.split(BATCH) for part in workload.data), strict=True):
                peer.featurize(batch, num_samples=len(batch[0]))
            peer.finalize_features([seed])
            task.output = workload.output
            peer.start_scoring_checkpoint("queries", weights, seed, len(queries[0]))
            peer.score(queries, num_samples=len(queries[0]))
            seconds.append(process_time() - start)
        mean_eigenvalue = float((peer.saver.current_store["grads"] ** 2).sum(0).mean())
        for ridge in RIDGES:
            if ridge:
                refit(peer, ridge * mean_eigenvalue)
            for count, name in ((1, "1 model"), (MODELS, f"{MODELS} models")):
                scores = torch.tensor(peer.finalize_scores("queries", range(count))).T
                yield f"{name}, ridge {ridge:g}", scores, seconds[count - 1]


def traker(workload, task, folder):
    """It projects to its default of 2,048 dimensions, or to half the number of examples where that is less."""
    model, examples = without_frozen(workload.network()), len(workload.data[0])
    size = sum(parameter.numel() for parameter in model.parameters())
    projector = KeptProjector(size, min(2048, examples // 2), 0, "rademacher", "cpu", torch.bfloat16)
    options = {"device": "cpu", "projector": projector, "use_half_precision": False, "logging_level": logging.ERROR}
    return TRAKer(model, task, examples, folder, **options)


def without_frozen(model):
    """TRAK takes the gradients of all parameters, so frozen ones become buffers."""
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if not parameter.requires_grad:
                delattr(module, name)
                module.register_buffer(name, parameter.data)
    return model


def refit(peer, ridge):
    """Another ridge needs no new gradients."""
    peer.score_computer.lambda_reg = ridge
    for state in peer.saver.model_ids.values():
        state["is_finalized"] = 0
    peer.finalize_features()
