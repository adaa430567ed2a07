"""Supervised fine-tuning with shared prefixes, and DPO with TRL, on examples that are tokenized already."""
