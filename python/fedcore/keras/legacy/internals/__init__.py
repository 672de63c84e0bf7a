"""All use of Keras 2's private parts, and the checks of it."""
