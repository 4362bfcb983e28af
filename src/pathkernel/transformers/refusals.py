"""Refuses, by name, the Trainer's settings that a recording cannot follow."""

from pathlib import Path
from typing import Any

from pathkernel.core.errors import RecordingError
from pathkernel.transformers import private

_UNSHARDED = "Train on one device, or with DistributedDataParallel."


def check_arguments(args: Any) -> None:
    """Called before the Trainer is set up, since some of these start other frameworks."""
    _refuse(
        (args.deepspeed, "DeepSpeed", f"it takes the optimizer's step itself. {_UNSHARDED}"),
        (args.fsdp, "FSDP", f"it shards the parameters. {_UNSHARDED}"),
        (args.parallelism_config, "parallelism_config", f"it splits examples or weights. {_UNSHARDED}"),
        (args.torch_compile, "torch_compile", "a compiled model draws other dropout masks. Turn it off."),
        (args.use_liger_kernel, "use_liger_kernel", "its fused loss has no term for each example. Turn it off."),
        (args.auto_find_batch_size, "auto_find_batch_size", "it starts training over. Set the batch size."),
        (args.neftune_noise_alpha, "neftune_noise_alpha", "its noise is no part of the model. Turn it off."),
        (
            args.fp16_full_eval or args.bf16_full_eval,
            "fp16_full_eval or bf16_full_eval",
            "it leaves the weights rounded. Turn it off.",
        ),
    )


def check_trainer(trainer: Any) -> None:
    """What shows only once the model is ready, or comes from Accelerate's own configuration."""
    _refuse(
        (trainer.is_deepspeed_enabled, "DeepSpeed", f"it takes the optimizer's step itself. {_UNSHARDED}"),
        (trainer.is_fsdp_enabled, "FSDP", f"it shards the parameters. {_UNSHARDED}"),
        (trainer.args.n_gpu > 1, "DataParallel", "it splits batches. Use torchrun, or set CUDA_VISIBLE_DEVICES."),
        (
            getattr(trainer.model, "quantization_method", None),
            "A quantised model",
            "its weights cannot be stored and restored. Load the model without quantization_config.",
        ),
        (
            private.checkpoints_reentrantly(trainer.model),
            "Checkpointing with use_reentrant=True",
            "torch cannot take its gradients apart. Set use_reentrant=False.",
        ),
    )


def check_not_uploaded(folder: Path, args: Any) -> None:
    """``push_to_hub`` uploads all in ``output_dir`` that does not begin with an underscore."""
    run, output = folder.resolve(), Path(args.output_dir or "").resolve()
    if run.is_relative_to(output) and not str(run.relative_to(output)).startswith("_"):
        raise RecordingError(
            f"push_to_hub would upload {run}, which contains the training data. Put run_dir outside output_dir, "
            "or begin its name with an underscore."
        )


def _refuse(*cases: tuple[Any, str, str]) -> None:
    for found, name, reason in cases:
        if found:
            raise RecordingError(f"{name} cannot be recorded: {reason}")
