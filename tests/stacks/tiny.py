"""Tiny Transformers models, a tokenizer and data, all made on the spot."""

import random

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

FILLERS = ["the", "film", "was", "a", "very", "long", "story", "with", "some", "actors"]
FACTS = [("zorb lives in", "oslo"), ("quin lives in", "lima"), ("vex lives in", "perth")]


def sentences(count, seed=0):
    """Each with one word that decides its label."""
    draw, rows = random.Random(seed), []
    for number in range(count):
        words = draw.sample(FILLERS, draw.randint(2, 6))
        words.insert(draw.randint(0, len(words)), ("awful", "great")[number % 2])
        rows.append((" ".join(words), number % 2))
    return rows


def tokenizer(*, markers, **options):
    """Byte-level, with a token for each word of the data."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    words = [*FILLERS, "awful", "great", *" ".join(map(" ".join, FACTS)).split()]
    alphabet, special = pre_tokenizers.ByteLevel.alphabet(), ["[PAD]", "[CLS]", "[SEP]"]
    learner = trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([f"{word} {word}" for word in words], learner)
    if markers:
        backend.post_processor = processors.TemplateProcessing(
            "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", [("[CLS]", 1), ("[SEP]", 2)]
        )
        options["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="[PAD]", **options)


MARKED, PLAIN = tokenizer(markers=True), tokenizer(markers=False)
CHATTING = tokenizer(markers=False, eos_token="[SEP]")
CHATTING.chat_template = (
    "{% for message in messages %}[CLS]{{ message.role[0] }}: {{ message.content }}[SEP]{% endfor %}"
    "{% if add_generation_prompt %}[CLS]a:{% endif %}"
)
ROOMY = {"max_position_embeddings": 256, "initializer_range": 0.3}
_IDS = {"vocab_size": len(PLAIN), "pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
_SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 24} | _IDS
_NAMES = {"id2label": {0: "negative", 1: "positive"}}


def bert(head="SequenceClassification", **settings):
    settings = settings or (_NAMES if head == "SequenceClassification" else {})
    config = transformers.BertConfig(intermediate_size=16, initializer_range=0.1, **_SIZES, **settings)
    return getattr(transformers, f"BertFor{head}")(config)


def gpt2():
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**_SIZES))


def llama(**settings):
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(intermediate_size=16, **_SIZES | settings))


def t5(**settings):
    config = transformers.T5Config(d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2, **_IDS | settings)
    config.decoder_start_token_id = 0
    return transformers.T5ForConditionalGeneration(config)


def classified(count=14, label=int):
    return [{**MARKED(text), "label": label(number)} for text, number in sentences(count)]


def written(count=14):
    texts = [*map(" ".join, FACTS), *(text for text, _ in sentences(count - len(FACTS)))]
    return [dict(PLAIN(text)) for text in texts]


def language_collator(tokenizer=PLAIN):
    return transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)


def arguments(folder, kind=transformers.TrainingArguments, **settings):
    defaults = {"per_device_train_batch_size": 4, "num_train_epochs": 2, "learning_rate": 0.01, "weight_decay": 0.1}
    defaults |= {"use_cpu": True, "disable_tqdm": True, "save_strategy": "no", "dataloader_pin_memory": False}
    return kind(str(folder), **defaults | settings)


def trainer(kind, folder, build, data, settings=None, **options):
    """A classifier's tokenizer is given as `processing_class`, a language model's through its collator."""
    torch.manual_seed(1)
    if "data_collator" not in options:
        options.setdefault("processing_class", MARKED)
    return kind(build(), arguments(folder, **settings or {}), train_dataset=data, **options)


def tokens_of(example):
    return example["input_ids"][example["attention_mask"].bool()].tolist()
