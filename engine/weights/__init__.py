"""New weights for a model that is loaded."""
