"""Turns a worker's outputs for one choice into text deltas, and applies stop strings."""

from baton.proto.control import Output
from baton.services.gateway.reply.detokenizer import Detokenizer
from baton.services.gateway.reply.stops import StopMatcher, StopStrings
from baton.services.gateway.request import Delta, Sampling


class OutputProcessor:
    """Detokenizes one choice. Its text does not depend on how tokens are grouped in outputs."""

    def __init__(
        self, index: int, detokenizer: Detokenizer, stops: StopStrings, sampling: Sampling
    ) -> None:
        self.finished = False
        self._index = index
        self._detokenizer = detokenizer
        self._include_stop = sampling.include_stop_str_in_output
        self._stop_strings = stops
        self._stops = StopMatcher(list(stops.patterns), include=self._include_stop)
        self._min_tokens = sampling.min_tokens
        self._characters = 0

    def process(self, output: Output) -> Delta:
        stops, strings, finish = self._stops, self._stop_strings, output.finish
        text, offsets = "", []
        last = len(output.tokens) - 1 if finish else None
        for index, token in enumerate(output.tokens):
            # A stop token is counted and scored, but is not part of the text.
            hidden = index == last and finish == "stop" and not self._include_stop
            piece = "" if hidden else self._detokenizer.push(token)
            if index == last:
                piece += self._detokenizer.flush()
            offsets.append(self._characters)
            self._characters += len(piece)
            if not hidden:
                piece += strings.placeholders.get(token, "")
            text += stops.push(piece, may_stop=output.position + index >= self._min_tokens)
            if stops.matched:
                finish = "stop"
                break
        if finish:
            self.finished = True
            text += stops.held
        count = len(offsets)
        logprobs = output.logprobs[:count] if output.logprobs else []
        tokens = output.tokens[:count]
        text, matched = strings.visible(text), strings.patterns.get(stops.matched or "")
        experts = output.experts and output.experts[:count]
        return Delta(
            self._index, output.position, text, tokens, offsets, logprobs, finish, matched, experts
        )
