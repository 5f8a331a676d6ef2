"""What every package shares: settings, budgets, errors, messages, seeds, output folders and result rows."""
