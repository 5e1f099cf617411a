"""Pausing the fleet, putting it to sleep and giving it new weights."""
