from types import SimpleNamespace

import numpy as np
import pytest

from pathkernel.core.errors import PathKernelError
from pathkernel.sklearn import PathKernelClassifier
from pathkernel.tabular.pretrained import load_backbone
from tests.sklearn.data import FILLER, WORDS, reviews, stripes

transformers = pytest.importorskip("transformers")
QUICK = {"calibrate": False, "record": False}
TINY = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def text_model(folder):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *FILLER, *WORDS["happy"], *WORDS["upset"]]
    transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)}).save_pretrained(folder)
    transformers.BertModel(
        transformers.BertConfig(vocab_size=len(words), intermediate_size=32, **TINY)
    ).save_pretrained(folder)
    return str(folder)


def test_a_text_encoder_is_learned_from_and_padding_changes_nothing(tmp_path):
    model = PathKernelClassifier(encoder=text_model(tmp_path), **QUICK).fit(*reviews())
    texts, moods = reviews(seed=1)
    assert model.score(texts, moods) > 0.9
    together = model.predict_proba(["the parcel was really great today " * 200, "awful"])
    np.testing.assert_allclose(together[1], model.predict_proba(["awful"])[0], atol=1e-3)


def test_an_image_encoder_is_learned_from(tmp_path):
    config = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[32], depths=[1])
    transformers.ResNetModel(config).save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text(
        '{"image_processor_type": "ViTImageProcessor", "size": {"height": 32, "width": 32}}'
    )
    model = PathKernelClassifier(encoder=str(tmp_path), **QUICK).fit(*stripes())
    assert model.score(*stripes(seed=1)) > 0.9
    with pytest.raises(PathKernelError, match="reads images, but the data has none"):
        model.fit(*reviews())


def test_an_encoder_that_changed_since_fitting_is_refused(tmp_path):
    model = PathKernelClassifier(encoder=text_model(tmp_path), steps=1, **QUICK).fit(*reviews())
    load_backbone.cache_clear()
    text_model(tmp_path)
    with pytest.raises(PathKernelError, match="has changed since fitting"):
        model.predict(["great"])


def test_a_folder_without_a_model_is_named(tmp_path):
    with pytest.raises(PathKernelError, match="Cannot use the encoder"):
        PathKernelClassifier(encoder=str(tmp_path)).fit(*reviews())


def test_a_hub_model_is_loaded_by_its_commit_which_is_kept(tmp_path, monkeypatch):
    folder, asked = text_model(tmp_path / "hub"), []
    for source in (transformers.AutoModel, transformers.AutoTokenizer):

        def from_hub(name, *, revision, load=source.from_pretrained, **options):
            asked.append(revision)
            return load(folder, **options)

        monkeypatch.setattr(source, "from_pretrained", from_hub)
    commits = iter(["a" * 40, "b" * 40])
    monkeypatch.setattr("huggingface_hub.resolve_revision", lambda name: SimpleNamespace(resolved=next(commits)))
    PathKernelClassifier(encoder="some/model", steps=1, **QUICK).fit(*reviews()).save(tmp_path / "fitted")
    load_backbone.cache_clear()
    PathKernelClassifier.load(tmp_path / "fitted").predict(["great"])
    assert asked == ["a" * 40] * 4
