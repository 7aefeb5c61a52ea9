"""Where memory and traffic go: estimated before training, and measured after it."""
