"""Media in prompts: which towers' outputs are here, and how they enter a step."""
