"""A Hugging Face model as files: its configuration, download, tensors and upload. Nothing here needs PyTorch."""
