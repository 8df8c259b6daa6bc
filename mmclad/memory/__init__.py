"""A bounded memory of earlier tasks: what it holds, and how that is chosen."""
