"""Demonstrations for supervised fine-tuning: collecting them, and training on them."""
