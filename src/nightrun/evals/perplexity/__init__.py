"""`nightrun eval --text`: the loss of a model on any source that training reads."""
