"""What this machine has to build and run engines with: the card and the runtime packages."""
