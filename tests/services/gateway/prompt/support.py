"""Judges a reply's grammar with llguidance, over a vocabulary of single bytes and markers."""

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from baton.services.gateway.prompt.grammar import child
from baton.services.gateway.prompt.grammar.lark import grammar_parts
from baton.services.gateway.request import Chat

EOS = 256


class Judge:
    """`markers` makes the formats' markers special "tokens", merely "added" ones, or "text"."""

    def __init__(self, config, markers="tokens", constraint=None, **chat):
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        words = self.words = Tokenizer(models.BPE({char: i for i, char in enumerate(alphabet)}, []))
        words.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        words.decoder = decoders.ByteLevel()
        tokens = [] if markers == "text" else config.markers
        words.add_special_tokens(["<eos>"])
        (words.add_tokens if markers == "added" else words.add_special_tokens)(tokens)
        added = {each: words.token_to_id(each) for each in tokens}
        chat = Chat(messages=[], **{"strict_tools": frozenset(config.tools)} | chat)
        compiled = child.compile_parts(grammar_parts(constraint, chat, config, added.get))
        assert "grammar" in compiled, compiled
        vocabulary = LLTokenizer(words.to_str(), eos_token=EOS)
        self._matcher = LLMatcher(vocabulary, compiled["grammar"], log_level=0)
        assert not self._matcher.is_error(), self._matcher.get_error()

    def accepts(self, text):
        matcher, tokens = self._matcher.deep_copy(), self.words.encode(text).ids
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    def sample(self, random, limit=1500):
        """What a model without sense might write, or None if it does not end within `limit`."""
        matcher, tokens = self._matcher.deep_copy(), []
        # Without a liking for what closes things, strings and lists would hardly ever end.
        weights = np.ones(self.words.get_vocab_size())
        weights[EOS:] = 30
        weights[self.words.encode("\"'}])/").ids] = 30
        while len(tokens) < limit:
            (allowed,) = np.frombuffer(matcher.compute_logit_bias(), np.uint8).nonzero()
            assert not matcher.is_error(), matcher.get_error()
            (token,) = random.choices(allowed.tolist(), weights[allowed].tolist())
            if token == EOS:
                return self.words.decode(tokens, skip_special_tokens=False)
            matcher.consume_token(token)
            tokens.append(token)
        return None
