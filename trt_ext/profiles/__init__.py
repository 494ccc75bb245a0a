"""The ranges of sizes that users convert, and their limits."""
