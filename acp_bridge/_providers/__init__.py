"""What a provider is, how each is launched, and what each does its own way."""
