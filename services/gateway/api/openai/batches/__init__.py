"""OpenAI's batches: their lines, their routes, and the runner inside each gateway."""
