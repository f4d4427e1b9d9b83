"""What every other package needs: errors, files, progress and arguments."""
