"""From output tokens to a reply: detokenizing, stop strings, reasoning and tool calls."""
