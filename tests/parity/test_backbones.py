import numpy as np
import pytest

from tests.checkpoints.backbones import IMAGE_MODELS, our_features
from tests.parity.peer import PEER_PYTHON, ask_about_backbones

pytestmark = [
    pytest.mark.parity,
    pytest.mark.skipif(not PEER_PYTHON.exists(), reason="needs `make peers`"),
]


def test_every_feature_matches_transformers():
    for name, expected in ask_about_backbones([*IMAGE_MODELS, "facebook/vit-mae-base"]).items():
        error = np.abs(our_features(name) - expected).max()
        print(f"{name}: {error:.1e}")
        assert error < 1e-4
