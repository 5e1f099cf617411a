"""From a request to token ids and sampling parameters: templates, the tokenizer and grammars."""
