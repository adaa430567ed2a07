"""The three APIs that agents speak, each read into and written from our one form of conversation."""
