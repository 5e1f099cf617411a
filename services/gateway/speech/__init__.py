"""Transcription with Whisper, which hears a recording one window at a time."""
