"""Text in and out: chat templates, tokenizing, grammars, detokenizing and tool calls."""
