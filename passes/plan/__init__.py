"""Passes that give each mesh axis its role."""
