"""OpenAI's routes for transcription and translation."""
