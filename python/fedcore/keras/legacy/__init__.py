"""All that is Keras 2's, which is the package `tf_keras`."""
