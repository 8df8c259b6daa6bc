"""Decides whether an update is safe to ship, and holds later commands to that verdict."""
