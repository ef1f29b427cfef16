"""Families of training runs that differ in a few keys, and their comparison."""
