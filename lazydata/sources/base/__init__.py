"""Files, their names, the policy for reading them, and the session."""
