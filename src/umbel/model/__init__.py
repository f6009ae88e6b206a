"""What a model is and what it computes, whichever back end runs it."""
