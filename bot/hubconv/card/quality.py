"""What `--evaluate` found, in the words of a card or a report."""

from collections.abc import Sequence

from hubconv_core import markdown
from hubconv_core.receipt.records import Evaluation, OutputRecord

_METHOD = (
    "KL is the mean Kullback-Leibler divergence of the next token's probabilities from the source's, in "
    "nats: 0 is the same, and lower is better. Same top token is how often both rank one token first."
)
_WEIGHTS_ALONE = "The weights were decoded and run in float32, so any rounding of activations comes on top."


def kl_text(evaluation: Evaluation) -> str:
    return f"{evaluation.kl:.3g}" if evaluation.kl >= 1e-4 else "<0.0001"


def agreement_text(evaluation: Evaluation) -> str:
    return f"{evaluation.top_token_agreement:.1%}"


def figures_of(evaluation: Evaluation) -> str:
    return f"KL {kl_text(evaluation)}, same top token {agreement_text(evaluation)}"


def method_note(records: Sequence[OutputRecord]) -> str | None:
    evaluations = [record.evaluation for record in records if record.evaluation]
    if not evaluations:
        return None
    texts = dict.fromkeys(
        f"{each.tokens:,} tokens of "
        + (markdown.code(each.text.name) if each.text else "hubconv's evaluation text")
        for each in evaluations
    )
    caution = " Figures from different texts cannot be compared." if len(texts) > 1 else ""
    return f"{_METHOD} They were measured on {' or '.join(texts)}.{caution} {_WEIGHTS_ALONE}"
