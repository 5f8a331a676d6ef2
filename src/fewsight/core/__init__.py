"""What every package shares: settings, budgets, errors, seeds, run folders and result rows."""
