"""Quality, cost and selection statistics."""
