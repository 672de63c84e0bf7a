"""What `fit` trains, with Keras 2."""

from learning.whole_models import *  # noqa: F403
