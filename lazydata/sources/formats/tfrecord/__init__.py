"""TFRecord files of `tf.Example` records."""
