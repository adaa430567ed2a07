"""The search behind `appliance tune`, which tries values of recipe keys in short real runs."""
