"""Records any Hugging Face ``Trainer``'s run, and explains it in words."""

from pathkernel.transformers.explanation import TextExplanation
from pathkernel.transformers.index import TextIndex
from pathkernel.transformers.index_opening import build_index, load_index
from pathkernel.transformers.loading import load
from pathkernel.transformers.losses import loss
from pathkernel.transformers.recording import record
from pathkernel.transformers.run import TextRun
from pathkernel.transformers.trainer import Trainer

__all__ = ["TextExplanation", "TextIndex", "TextRun", "Trainer", "build_index", "load", "load_index", "loss", "record"]
