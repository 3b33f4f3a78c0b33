"""Reading media, and preparing it as a model's encoders expect."""
