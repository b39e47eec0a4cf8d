"""corelot's own files to the model."""
