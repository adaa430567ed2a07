"""Optimisations that make the embedded trainer fast on a CPU. None of them changes what is computed.

Two of them call private operators of PyTorch. Each tries its operator once, and if that fails, plain PyTorch is used.
"""
