"""Someone else's torch module as a back end."""
