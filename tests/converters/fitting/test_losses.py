"""The estimate of a type's loss, against the error of all rows."""

import numpy as np
import pytest

from hubconv_core.encoder import Chunk
from hubconv_core.fitting.losses import measured_losses
from hubconv_core.formats.imatrix import Importance
from hubconv_core.schemes.gguf_blocks import GgufEncoder
from hubconv_core.tensor_views import constant
from hubconv_core.writers.adjustable import Adjustable


@pytest.mark.parametrize("outlier", [1, 30])
def test_a_column_with_huge_inputs_and_weights_hides_no_error(outlier):
    values = np.random.default_rng(0).normal(size=(512, 512)).astype(np.float32)
    values[:, 7] *= outlier
    sums = np.ones(512, np.float32)
    sums[7] = outlier**2
    importance = Importance(constant("sums", sums))
    tensor = constant("weight", values)
    encoders = [GgufEncoder(dtype, importance) for dtype in ("Q2_K", "Q4_K", "Q8_0")]
    # This is the sensitivity if every row's gradient is 1.
    sensitivity = float(np.square(values).mean(axis=1).sum())
    (losses,) = measured_losses([Adjustable(tensor, encoders, sensitivity, importance)], lambda *_: None)
    whole = Chunk(tensor, range(tensor.count), values.ravel().view(np.uint8), 0)
    errors = [np.square(each.rounded(whole).reshape(values.shape) - values) for each in encoders]
    assert losses == pytest.approx([(each @ sums).sum() / sums.sum() for each in errors], rel=0.35)
