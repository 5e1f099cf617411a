"""The prompts of a reranker that is a decoder, which reads a query and a document as a chat."""

import re
from dataclasses import dataclass

from baton.services.gateway.prompt.template import ChatTemplate
from baton.services.gateway.prompt.truncation import Tokenized, Truncator
from baton.services.gateway.request import Chat, Json

# The words that Qwen3-Reranker was trained on.
_QWEN3_SYSTEM = (
    "Judge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".'
)
_QWEN3_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"


def names_role(template: ChatTemplate, role: str) -> bool:
    return bool(re.search(f"""["']{role}["']""", template.source))


@dataclass(frozen=True)
class PairChats:
    """Tokenizes a query and a document as one chat.

    It uses a template that knows the roles `query` and `document`, or else Qwen3's own.
    """

    template: ChatTemplate
    truncator: Truncator
    instruction: str
    variables: Json

    def tokenize(self, query: str, document: str, most: tuple[int, int]) -> Tokenized:
        """Cuts each text to its `most` (0 is any). Beyond that, only the document is cut."""
        cut = self.truncator
        query, document = (
            cut.shortened(text, tokens) if tokens else cut.bounded(text)
            for text, tokens in zip((query, document), most, strict=True)
        )
        ids = self._ids(query, document)
        if cut.limit is not None and len(ids) > cut.limit:
            kept = len(cut.tokenizer.encode(document, add_special_tokens=False))
            # Tokens join otherwise at the document's new end, so one cut may not be enough.
            while len(ids) > cut.limit and kept > 0:
                kept -= len(ids) - cut.limit
                ids = self._ids(query, document := cut.shortened(document, kept))
        return Tokenized(ids)

    def _ids(self, query: str, document: str) -> list[int]:
        variables, is_open = self.variables, False
        if names_role(self.template, "document"):
            turns = {"query": query, "document": document}
            if self.instruction:
                variables = {"instruction": self.instruction} | variables
                if names_role(self.template, "system"):
                    turns = {"system": self.instruction} | turns
        else:
            instruction = self.instruction or _QWEN3_INSTRUCTION
            asked = f"<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {document}"
            turns, is_open = {"system": _QWEN3_SYSTEM, "user": asked}, True
            variables = variables | {"enable_thinking": False}
        messages = [{"role": role, "content": text} for role, text in turns.items()]
        chat = Chat(messages=messages, add_generation_prompt=is_open, variables=variables)
        return self.template.control.ids(self.template.render(chat), add_special_tokens=False)
