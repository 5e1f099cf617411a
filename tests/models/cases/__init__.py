"""Tiny configs of every family. The tests of families run each file's `CONFIGS`.

A key is a model type and, after a space, a variant. Each value is far enough from its default to
tell.
"""

from tests.support.checkpoints import BOS, CONTEXT, EOS, VOCAB_SIZE

COMMON = {"vocab_size": VOCAB_SIZE, "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": 0}
COMMON |= {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
ANY = {"max_position_embeddings": CONTEXT}
GATED = ANY | {"intermediate_size": 96, "num_key_value_heads": 2}
WINDOW = {"sliding_window": 21}
