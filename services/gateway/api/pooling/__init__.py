"""The routes that answer with vectors or scores: embeddings, classes, reranking and pooling."""
