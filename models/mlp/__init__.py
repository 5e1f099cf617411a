"""MLPs: the part of a layer that works on each token alone."""
