"""TensorFlow Serving's messages and files. Only the server imports this."""
