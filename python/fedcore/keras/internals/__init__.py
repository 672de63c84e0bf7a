"""All use of Keras 3's private parts, and the checks of it."""
