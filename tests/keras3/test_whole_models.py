"""What `fit` trains, with Keras 3."""

from learning.whole_models import *  # noqa: F403
