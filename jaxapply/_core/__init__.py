"""What every op shares: checks, guarded numerics, and the runners that turn a rule into a form."""
