"""What is kept on disk: profiles, and the cache of engines."""
