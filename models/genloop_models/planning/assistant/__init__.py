"""Plans the draft step of a Gemma 4 assistant for its target model."""
