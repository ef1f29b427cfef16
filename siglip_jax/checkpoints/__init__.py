"""Models on disk: run folders, and other libraries' formats."""
