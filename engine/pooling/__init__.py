"""The engine of encoders: whole inputs, packed into steps, with no cache and no sampling."""
