"""The findings, in plain words. Contributions say what happened; only effects may say what would."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pathkernel.report.content import Check, Entry, Kind, Query, Ranking, Waterfall

LONGEST_LABEL = 48
MOST_MIXUPS = 5


@dataclass(frozen=True)
class Wording:
    title: str
    heading: str
    score: str
    meaning: str
    supporting: str
    opposing: str


WORDING: dict[Kind, Wording] = {
    "contributions": Wording(
        "What made the model do this",
        "What happened in training",
        "Contribution",
        "A contribution is how far an example moved the output during this run. It is an account, not a what-if: "
        "other examples make up for a missing one.",
        "For",
        "Against",
    ),
    "effects": Wording(
        "What would change without these examples",
        "What dropping an example would do",
        "Effect",
        "These are estimates. Training again without an example would lower the output by about its effect, or raise "
        "it where the effect is negative.",
        "These hold it up: without them it would fall",
        "These hold it down: without them it would rise",
    ),
    "reasons": Wording(
        "Why the model predicts this",
        "The main reasons",
        "Without it",
        "These training examples pushed the model towards its prediction, and it was really trained again without "
        "them.",
        "",
        "",
    ),
    "similarity": Wording(
        "What the model sees as alike",
        "Most similar",
        "Similarity",
        "These are the training examples that the model treats as most alike. At 1, it cannot tell two apart. "
        "The measure is the cosine under the path kernel, which compares what training on each would change.",
        "",
        "",
    ),
}


def number(value: float, digits: int = 3) -> str:
    """To so many significant ``digits``, with a true minus sign.

    >>> number(-0.012345), number(12345.6), number(2.0), number(3e-9)
    ('−0.0123', '12,346', '2.00', '3.0e−09')
    """
    if value == 0 or not math.isfinite(value):
        return f"{abs(value):g}"
    if not 1e-4 <= abs(value) < 1e9:
        return f"{value:.1e}".replace("-", "−")
    decimals = digits - 1 - math.floor(math.log10(abs(float(f"{value:.{digits}g}"))))
    return f"{value:,.{max(decimals, 0)}f}".replace("-", "−")


def signed(value: float) -> str:
    return ("+" if value > 0 else "") + number(value)


def count(size: int, noun: str, plural: str | None = None) -> str:
    return f"{size:,} {noun if size == 1 else plural or noun + 's'}"


def shortened(label: Any, length: int = LONGEST_LABEL) -> str:
    """A label that fits into a sentence."""
    text = str(label)
    return text if len(text) <= length else text[: length - 1] + "…"


def called(id_: Any, noun: str) -> str:
    """A number needs saying what it counts. A file goes by its folder and name.

    >>> called(12, "row"), called("data/photos/cats/7.png", "row")
    ('row 12', 'cats/7.png')
    """
    return "/".join(re.split(r"[/\\]", id_)[-2:]) if isinstance(id_, str) else f"{noun} {id_}"


def in_a_list(names: Sequence[str]) -> str:
    """
    >>> in_a_list(["a"]), in_a_list(["a", "b", "c"])
    ('a', 'a, b and c')
    """
    *others, last = names
    return f"{', '.join(others)} and {last}" if others else last


def title(queries: Sequence[Query]) -> str:
    kinds = [ranking.kind for query in queries for ranking in query.rankings]
    return WORDING[kinds[0]].title if kinds else "Do the predicted effects hold?"


def mention(entry: Entry) -> str:
    return f"example {entry.id}" + (f" (labelled {shortened(entry.view.label)})" if entry.view.label else "")


def finding(query: Query, output: str) -> str:
    """What stands out about one query, from its waterfall and its first list."""
    if query.summary and query.has_reasons:
        return query.summary
    sentences = [query.summary] if query.summary else []
    parts = query.waterfall
    if parts:
        sentences.append(journey(parts, output))
    if query.rankings:
        sentences.append(ranking_finding(query.rankings[0], "it" if parts else output))
    return " ".join(sentences)


def journey(parts: Waterfall, output: str) -> str:
    return f"Training took {output} from {number(parts.initial)} to {number(parts.prediction)}."


def ranking_finding(ranking: Ranking, output: str) -> str:
    strongest = [entries[0] for entries in (ranking.supporting, ranking.opposing) if entries]
    if not strongest:
        return f"No training example moved {output}."
    if ranking.kind == "similarity":
        return f"The nearest is {mention(strongest[0])}, at a similarity of {number(strongest[0].score)}."
    clause = what_if_clause if ranking.kind == "effects" else push_clause
    clauses = [clause(entry, name) for entry, name in zip(strongest, (output, "it"), strict=False)]
    sentence = "; ".join(clauses)
    return f"{sentence[0].upper()}{sentence[1:]}."


def what_if_clause(entry: Entry, output: str) -> str:
    direction = "lower" if entry.score > 0 else "higher"
    return f"without {mention(entry)}, {output} would be about {number(abs(entry.score))} {direction}"


def push_clause(entry: Entry, output: str) -> str:
    direction = "up" if entry.score > 0 else "down"
    return f"{mention(entry)} pushed {output} {direction} the most ({signed(entry.score)})"


def overview(queries: Sequence[Query], output: str) -> str:
    """What holds across the queries. A single query speaks for itself."""
    if len(queries) == 1:
        return finding(queries[0], output)
    sentences = []
    parts = [query.waterfall for query in queries if query.waterfall]
    if parts:
        start, end = np.mean([(part.initial, part.prediction) for part in parts], axis=0)
        sentences.append(f"On average, training took {output} from {number(start)} to {number(end)}.")
    firsts = [(query.view.label, query.rankings[0]) for query in queries if query.rankings]
    firsts = [(label, ranking) for label, ranking in firsts if ranking.supporting]
    agreeing = sum(label is not None and label == ranking.supporting[0].view.label for label, ranking in firsts)
    if agreeing:  # none agree where labels are real numbers, and saying so would mislead
        role = "nearest" if firsts[0][1].kind == "similarity" else "most supportive"
        sentences.append(f"For {agreeing} of {len(queries)} queries, the {role} training example has the same label.")
    elif firsts:
        entry = max((ranking.supporting[0] for _, ranking in firsts), key=lambda entry: entry.score)
        sentences.append(f"The highest score for any query is {number(entry.score)}, from {mention(entry)}.")
    return " ".join(sentences)


def other_parts(parts: Waterfall) -> str:
    """What the waterfall's bars mean that are not the examples'."""
    sentences = []
    if parts.regularization:
        sentences.append("Regularization is the pull towards small weights.")
    if parts.unattributed:
        sentences.append("Unattributed is what no example's gradient caused.")
    return " ".join([*sentences, "The residual is what the other parts leave over, such as rounding."])


def cancellation(parts: Waterfall) -> str:
    gross = parts.supporting - parts.opposing
    if gross < 3 * abs(parts.examples) or not parts.examples:
        return "The sums of all positive and of all negative contributions."
    return (
        f"Contributions mostly cancel: their sizes add up to {gross / abs(parts.examples):,.0f} times their sum, "
        "so this chart has a scale of its own."
    )


def check_finding(check: Check) -> str:
    predicted, real = np.ravel(check.predicted), np.ravel(check.real)
    agreeing = int(np.sum(np.sign(predicted) == np.sign(real)))
    sentence = f"Real retraining moved the output in the predicted direction in {agreeing} of {len(real)} cases."
    if len(real) < 3 or not predicted.std() or not real.std():
        return sentence
    correlation = np.corrcoef(predicted, real)[0, 1]
    slope = predicted @ real / (predicted @ predicted)
    return (
        f"{sentence} The correlation is {correlation:.2f}, and real changes were about {slope:.2f} times the predicted."
    )


def audit_finding(flagged: int, total: int) -> str:
    if not flagged:
        return f"No label stands out as wrong among {count(total, 'example')}. The most doubtful still come first."
    verb = "looks" if flagged == 1 else "look"
    decimals = 1 if 1000 * flagged >= total else 3
    percent = f"{flagged / total:.{decimals}%}"
    return (
        f"{flagged:,} of {count(total, 'label')} ({percent}) {verb} wrong. "
        "A flag is a reason to look, not a verdict: rare and hard examples can be flagged too."
    )


def common_mixups(labels: Sequence[str], suggested: Sequence[str], flagged: np.ndarray) -> list[tuple[str, str, int]]:
    """The pairs of given and suggested label that recur most among the flagged examples, with their counts."""
    pairs = Counter((labels[row], suggested[row]) for row in np.flatnonzero(flagged).tolist())
    mixups = []
    for (label, suggestion), size in pairs.most_common():
        if size > 1 and suggestion not in ("", label):
            mixups.append((label, suggestion, size))
    return mixups[:MOST_MIXUPS]
