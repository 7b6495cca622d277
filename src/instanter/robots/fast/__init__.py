"""The FAST action tokenizer, which writes a chunk as tokens."""
