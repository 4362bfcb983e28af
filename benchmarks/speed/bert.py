"""The Hugging Face Trainer, beside the stock one."""

from dataclasses import replace
from functools import partial

from benchmarks.speed.measure import Case
from benchmarks.speed.runs import Ask, measured

FACT_SENTENCES = 40


def parts(options):
    chosen = [model for model in options.models if not (options.quick and model == "facts")]
    return {model: planted_facts if model == "facts" else partial(sentiment, lora=model == "lora") for model in chosen}


def sentiment(options, *, lora):
    from benchmarks import language

    if options.quick:
        job = language.tiny_bert(options.sentences or 256, max(options.queries), lora=lora)
    else:
        job = language.bert(options.data, options.sentences, max(options.queries), lora=lora)
    asks = [
        Ask(feature, min(count, len(job.queries)))
        for feature in options.features
        for count in ([0] if feature in ("retrain", "audit") else options.queries)
    ]
    # With a pretrained model, a warm-up would cost far more than it takes out.
    found = measured(replace(job, device=options.device), asks, options.patience, warm=options.quick)
    return found.rows(record_target=1.1)


def tracing(job, folder, clock):
    from benchmarks.language import FACTS, traced

    load, queries, _ = job.opened(folder, len(FACTS))
    with clock:
        why = load().explain(queries)
    return f"residual {float(why.relative_residual.max()):.0e}, {traced(why)} of {len(FACTS)} facts rank first"


def planted_facts(options):
    from benchmarks import language

    job = replace(language.facts(language.planted(options.data, FACT_SENTENCES)), device=options.device)
    ask = Ask("explain", len(job.queries))
    found = measured(job, [], options.patience, others={ask: lambda run: Case(partial(tracing, job, run))}, warm=False)
    return found.rows()
