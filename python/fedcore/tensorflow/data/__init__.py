"""Users' `tf.data` datasets as rows of tables and shared steps."""
