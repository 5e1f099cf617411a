"""Under `baton up`, one process holds the weights that several workers on a card have in common."""
