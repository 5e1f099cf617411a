"""The building blocks of mixers, MLPs and heads. Each loads only the slice that its rank holds."""
