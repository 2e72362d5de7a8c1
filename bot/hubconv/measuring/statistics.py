"""What running a model tells about its weights. docs/imatrix.md gives the formulas."""

from dataclasses import dataclass, field, replace

from hubconv_core.dtypes import Floats


@dataclass(frozen=True, kw_only=True)
class Statistics:
    """Sums over the tokens for one weight. Each array has a row for each expert, or else one row."""

    # How many tokens reached it.
    counts: Floats
    # The squares of each input, and of the loss's gradient at each output.
    inputs: Floats
    outputs: Floats
    # The same, with each token counted by the squared norm of the other.
    weighted_inputs: Floats
    weighted_outputs: Floats
    # For each output: the KL that errors with the mean square of its weights would cost.
    sensitivities: Floats
    # Whether the weight has a row for each input, as GPT-2's have.
    is_transposed: bool

    def of_some(self, expert: int, outputs: slice) -> "Statistics":
        one = slice(expert, expert + 1)
        return replace(
            self,
            counts=self.counts[one],
            inputs=self.inputs[one],
            weighted_inputs=self.weighted_inputs[one],
            outputs=self.outputs[one, outputs],
            weighted_outputs=self.weighted_outputs[one, outputs],
            sensitivities=self.sensitivities[one, outputs],
        )


@dataclass
class Findings:
    head: Statistics
    is_tied: bool
    # These two go by the names of the saved tensors. The second has the sensitivity of each embedding.
    matrices: dict[str, Statistics] = field(default_factory=dict)
    lookups: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Run:
    """What was found, on how much text, and where."""

    findings: Findings
    chunks: int
    chunk_tokens: int
    device: str
