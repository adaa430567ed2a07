"""Token-exact conversations: chat templates, the tokenizer and tool-call formats."""
