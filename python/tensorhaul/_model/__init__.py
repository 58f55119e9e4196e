"""What torch and transformers know of a model: names, ties and initial values."""
