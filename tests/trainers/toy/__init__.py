"""A throwaway third trainer. tests/trainers/test_third_trainer.py copies this folder into the package."""
