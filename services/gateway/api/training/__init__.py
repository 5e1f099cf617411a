"""The routes that trainers use, with the names and fields of vLLM and SGLang."""
