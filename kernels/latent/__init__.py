"""Multi-head latent attention, and the indexer that makes it sparse."""
