"""What a command prints: text, progress bars and the wording of figures."""
